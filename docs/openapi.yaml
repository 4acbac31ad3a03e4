openapi: 3.1.0
info:
  title: ringfence's control API
  version: "1"
  description: >-
    HTTP on each tenant's Unix socket, which only its operators can use. Routes, fields and enum values are only ever added.
    An unknown route gets 404, and a wrong method 405, each with a list of causes.
servers:
  - url: http://localhost/api/v1
paths:
  /tenant.status:
    get:
      summary: The policy, and what it pins, exposes and costs
      responses:
        "200":
          description: The status
          content: { application/json: { schema: { $ref: "#/components/schemas/Status" } } }
  /tenant.policies:
    get:
      summary: Which policies the tenant could switch to, with their default keys
      responses:
        "200":
          description: One entry for each policy
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Usability" } } } }
        "503":
          description: The tenant cannot start a thread
          content: &causes { application/json: { schema: { type: array, items: { type: string } } } }
  /tenant.load:
    get:
      summary: The counts that `policy advise` takes the difference of. The frontend reads its NICs' counters first.
      responses:
        "200":
          description: Out is towards the devices. A count starts anew with the guest's driver.
          content: { application/json: { schema: { $ref: "#/components/schemas/Load" } } }
  /tenant.set-policy:
    put:
      summary: Switch, and answer once the new policy's protection holds
      requestBody:
        required: true
        content:
          application/json:
            example: { policy: "shared,invalidation=strict", dry_run: false, timeout_ms: 30000 }
            schema:
              type: object
              required: [policy]
              additionalProperties: false
              properties:
                policy: { type: string }
                dry_run: { type: boolean, default: false, description: Only check that it would fit }
                timeout_ms: { type: integer, default: 30000, minimum: 1, maximum: 3600000 }
                for_ms: { type: integer, minimum: 1, maximum: 86400000, description: Go back to the present policy after this time }
      responses:
        "200":
          description: Done
          content: { application/json: { schema: { $ref: "#/components/schemas/Switched" } } }
        "400":
          description: The request makes no sense, or is over 64 KiB
          content: *causes
        "409":
          description: Refused. The old policy is in force.
          content: { application/json: { schema: { $ref: "#/components/schemas/Switched" } } }
        "504":
          description: The guest took too long. The reason says which policy is in force.
          content: { application/json: { schema: { $ref: "#/components/schemas/Switched" } } }
  /tenant.events:
    get:
      summary: The last 256 events, and then each new one, a line each
      responses:
        "200":
          description: It ends with the tenant
          content: { application/x-ndjson: { schema: { $ref: "#/components/schemas/Event" } } }
        "503": &full { description: 64 streams are open already, content: *causes }
  /tenant.log:
    get:
      summary: The last MiB of the serial console, as the guest wrote it
      parameters: [{ name: follow, in: query, allowEmptyValue: true, schema: { type: string }, description: "With ?follow, it goes on until the tenant ends" }]
      responses:
        "200": &bytes { description: The bytes, content: { application/octet-stream: {} } }
        "409": &refused { description: "The guest is in no state for it, or another VMM has it", content: *causes }
        "503": *full
  /tenant.console:
    get:
      summary: The serial console from its last line on, until the tenant ends
      responses: { "200": *bytes, "409": *refused, "503": *full }
  /tenant.type:
    put:
      summary: Type up to 4096 bytes on the serial console
      requestBody: { content: { application/octet-stream: {} } }
      responses:
        "204": { description: They are on their way }
        "409": *refused
        "503": { description: The guest has not read what was typed before, content: *causes }
  /tenant.pause:
    put:
      summary: Stop the guest's vCPUs
      responses:
        "204": { description: They stand still }
        "409": *refused
        "504": &late { description: It has not happened yet, content: *causes }
  /tenant.resume:
    put:
      summary: Let them run again
      responses: { "204": { description: They run }, "409": *refused, "504": *late }
  /tenant.reboot:
    put:
      summary: Press the guest's power button, and boot it again once it is off
      requestBody:
        content:
          application/json:
            example: { force: false }
            schema: { type: object, properties: { force: { type: boolean, default: false, description: Reset it at once } } }
      responses: { "204": { description: It boots again }, "409": *refused, "504": *late }
  /tenant.resize:
    put:
      summary: Take memory from the guest or give it back, and answer once it has that size
      requestBody:
        required: true
        content:
          application/json:
            example: { size_bytes: 268435456, timeout_ms: 30000 }
            schema:
              type: object
              required: [size_bytes]
              additionalProperties: false
              properties:
                size_bytes: { type: integer, description: What the guest is to keep of its RAM }
                timeout_ms: { type: integer, default: 30000, maximum: 3600000 }
      responses:
        "204": { description: It has that size }
        "400": &senseless { description: The request makes no sense, content: *causes }
        "409": &unfit { description: "Refused for the size, the policy or the guest's driver", content: *causes }
        "504": { description: It has not come so far yet. It goes on trying., content: *causes }
  /tenant.snapshot:
    put:
      summary: Send a snapshot, as `ringfence snapshot` stores it
      description: >
        After the answer, the connection has the stream that snapshots.md describes. A frame of kind 5 can take the place of
        any other, and gives the reason for a refusal. After the end, send the byte 1 to let the guest go on, or 2 to end the tenant.
        A frame of kind 6 then has `pause_ms`, `outage_ms` and `failure`. If the connection closes earlier, the guest goes on.
      parameters: [{ name: Upgrade, in: header, required: true, schema: { const: ringfence-snapshot } }]
      responses: { "101": { description: The stream follows }, "400": *senseless }
  /tenant.migrate:
    put:
      summary: Send the running guest to another tenant, as `ringfence migrate` does
      description: >
        After the answer, the connection has frames as moving.md describes them, and the first is the manifest. Offer that to the
        destination, and then send one byte with that connection's descriptor. Steps with the progress follow, and last a frame of
        kind 6 with the times, or a refusal. If this connection closes before the guest changes hands, the guest stays.
      parameters: &upgrade [{ name: Upgrade, in: header, required: true, schema: { const: ringfence-snapshot } }]
      requestBody: &wish
        content:
          application/json:
            example: { max_outage_ms: 1000 }
            schema:
              type: object
              additionalProperties: false
              properties:
                max_outage_ms: { type: integer, default: 5000, description: The guest stays if the last round of copying would take longer }
                dry_run: { type: boolean, default: false, description: Only check an upgrade }
      responses: { "101": { description: The frames follow }, "400": *senseless }
  /tenant.upgrade:
    put:
      summary: Move the running guest to the programs that are installed now
      description: After the answer, the connection has steps with the progress, and last a frame of kind 6 with the times, or a refusal.
      parameters: *upgrade
      requestBody: *wish
      responses: { "101": { description: The frames follow }, "400": *senseless }
  /tenant.add-device:
    put:
      summary: Give the running guest a device that is on vfio-pci. Only cloud-hypervisor can.
      requestBody:
        required: true
        content:
          application/json:
            example: { device: "0000:fe:1f.6,id=storage" }
            schema:
              type: object
              required: [device]
              additionalProperties: false
              properties:
                device: { type: string, description: "A value of --device, without pf= and managed=on" }
                taken_as: { type: string, description: "The value with those keys, which a snapshot records" }
      responses: { "204": { description: The guest has been told of it }, "400": *senseless, "409": *refused }
  /tenant.remove-device:
    put:
      summary: Ask the guest to let go of a device, and answer once it has
      requestBody:
        required: true
        content:
          application/json:
            example: { device: storage, timeout_ms: 30000 }
            schema:
              type: object
              required: [device]
              additionalProperties: false
              properties:
                device: { type: string, description: "Its id, or its whole PCI address on the host" }
                timeout_ms: { type: integer, default: 30000, maximum: 3600000 }
      responses:
        "200":
          description: The device reaches nothing any more
          content: { application/json: { schema: { type: object, properties: { host_address: { type: string } } } } }
        "400": *senseless
        "409": *refused
        "504": *late
  /tenant.stop:
    put:
      summary: Press the guest's power button, as SIGTERM does, and cut it off after the tenant's stop timeout
      responses: { "204": { description: It has begun to stop } }
  /vmm.ping:
    get:
      summary: As in cloud-hypervisor
      responses:
        "200":
          description: ringfence's version
          content:
            application/json:
              schema:
                type: object
                required: [build_version, version, pid, features]
                properties:
                  build_version: { type: string }
                  version: { type: string }
                  pid: { type: integer }
                  features: { type: array, items: { type: string } }
  /vm.info:
    get:
      summary: A part of cloud-hypervisor's
      responses:
        "200":
          description: The machine
          content:
            application/json:
              schema:
                type: object
                required: [state, memory_actual_size, config]
                properties:
                  state: { type: string, enum: [Created, Running, Paused] }
                  memory_actual_size: { type: integer }
                  config:
                    type: object
                    properties:
                      cpus: { type: object, properties: { boot_vcpus: { type: integer }, max_vcpus: { type: integer } } }
                      memory: { type: object, properties: { size: { type: integer } } }
                      devices: { type: array, items: { type: object, properties: { path: { type: string } } } }
  /vm.resize:
    put:
      summary: A part of cloud-hypervisor's. It answers once the guest is asked.
      requestBody:
        required: true
        content:
          application/json:
            example: { desired_balloon: 268435456 }
            schema:
              type: object
              required: [desired_balloon]
              properties: { desired_balloon: { type: integer, description: Bytes that the guest is to do without } }
      responses: { "204": { description: The guest is asked }, "400": *senseless, "409": *unfit }
  /vm.shutdown:
    put:
      summary: End the tenant, without waiting for its guest
      responses: { "204": { description: It ends now } }
  /vmm.shutdown:
    put:
      summary: The same
      responses: { "204": { description: It ends now } }
components:
  schemas:
    Status:
      type: object
      required: [name, requested_policy, policy_in_force, pinned_bytes, reachable_bytes, faults, devices, host, guest]
      properties:
        name: { type: string }
        labels: { type: object, additionalProperties: { type: string } }
        file: { type: [string, "null"], description: The tenant file that it was launched from }
        pid: { type: integer }
        engine: { type: string, enum: [embedded, cloud-hypervisor, external] }
        version: { type: string, description: The release of the ringfence that runs the tenant }
        frontend_version: { type: [string, "null"], description: "That of the guest's ringfence.ko, or unknown if it does not say. Null without one." }
        vmm_version: { type: [string, "null"], description: That of cloud-hypervisor }
        needs_restart: { type: array, items: { type: string, enum: [ringfence, cloud-hypervisor] }, description: The programs that have been upgraded on disk since the launch }
        ended:
          type: [object, "null"]
          description: Null while the tenant runs. Only `ringfence status` answers after that.
          properties: { exit_code: { type: integer }, reason: { type: [string, "null"] } }
        outcome: { type: string, enum: [failed], description: "`ringfence status` adds it for a tenant that has ended" }
        numa:
          type: [object, "null"]
          description: Null on a host with one NUMA node
          properties:
            ram_percent: { type: object, additionalProperties: { type: integer }, description: "Each node's share of the resident RAM, by a sample" }
            vcpu_nodes: { type: array, items: { type: integer }, description: The nodes that a vCPU may run on }
            remote_devices: { type: array, items: { type: string }, description: The devices whose node lacks a vCPU or over a tenth of that RAM }
        vcpus: { type: integer }
        memory_bytes: { type: integer }
        host_memory:
          type: [object, "null"]
          description: Where that RAM is. Null until it has been measured.
          properties:
            resident_bytes: { type: integer }
            swapped_bytes: { type: integer }
            returned_bytes: { type: integer, description: "Given back, or never touched" }
        balloon:
          type: [object, "null"]
          description: Null unless memory was asked back
          properties:
            wanted_bytes: { type: integer, description: What the guest is to do without }
            held_bytes: { type: integer, description: What it says that it does without }
            free_page_reporting: { type: boolean }
            deflate_on_oom: { type: boolean }
            reporting: { type: boolean, description: Whether the guest reports its free pages now }
            reason: { type: [string, "null"], description: Why memory does not come back as asked }
        guest_state: { type: string, enum: ["off", running, paused, crashed, rebooting] }
        boots: { type: integer }
        crashes: { type: integer }
        crash: { type: [string, "null"], description: "While it is crashed, why" }
        serial_pty: { type: [string, "null"], description: Of --serial pty }
        dropped_log_lines: { type: integer, description: What a stuck reader of the log has lost }
        dropped_console_bytes: { type: integer, description: The same for the consoles }
        per_second: { $ref: "#/components/schemas/Figures", description: In the last second }
        since_switch: { $ref: "#/components/schemas/Figures", description: "Or since the guest's driver started, if that is later" }
        trial:
          type: [object, "null"]
          description: While the policy is set only for a time
          properties:
            back_to: { type: string }
            left_ms: { type: integer }
            failure: { type: [string, "null"], description: Why the last try to go back has failed }
        page_table_bytes: { type: integer, description: The most that the host IOMMU's page tables can have come to }
        page_table_limit_bytes: { type: integer }
        stopping: { type: boolean, description: Whether the guest has been asked to power off }
        full_disks: { type: array, items: { type: string }, description: The images that the guest cannot write until the host has room }
        requested_policy: { type: string }
        policy_in_force: { type: [string, "null"], description: Null while DMA is blocked }
        reason: { type: [string, "null"], description: Why the two differ }
        switching:
          type: [object, "null"]
          description: Until it ends, count only on what both policies stop
          properties: { from: { type: string }, to: { type: string } }
        draining: { type: [integer, "null"], description: "While a switch drains, the buffers that it still waits for" }
        kept_in_place: { type: integer, description: "Buffers from an earlier policy, which expose the rest of their pages" }
        busy: { type: boolean, description: "The host is pinning or unpinning. The figures are from before that, and all RAM counts as reachable." }
        limits:
          type: object
          description: Those of the host and of the tenant's file together. Null is no limit.
          properties:
            max_pinned_bytes: { type: [integer, "null"] }
            on_fault: { type: [string, "null"], enum: [quarantine, stop, null] }
            policies: { type: [array, "null"], items: { type: string } }
        pinned_bytes: { type: integer, description: "As the memlock limit counts it: a page that is mapped twice counts twice" }
        pin_limit_bytes: { type: [integer, "null"], description: The lowest limit }
        pin_limit_by: { type: [string, "null"], enum: [policy, limits, memlock, null] }
        pinned_frames: { type: integer, description: The guest's 2 MiB frames in which a page is pinned }
        reachable_bytes: { type: integer, description: Guest RAM that some device can reach now }
        granule_bytes: { type: integer, description: The unit in which the policy in force maps }
        host_mappings: { type: integer }
        limits_hit: { type: object, additionalProperties: { type: integer }, description: "How often a map has met each limit, by the limit's name" }
        exits_per_second: { type: integer, description: "Kicks and trapped accesses, in the last second" }
        faults: { type: [integer, "null"], description: A lower bound. Null if the kernel's log is not read. }
        devices: { type: array, items: { $ref: "#/components/schemas/Device" } }
        rejections: { type: array, items: { $ref: "#/components/schemas/Rejection" }, description: "The last 16, oldest first" }
        host: { $ref: "#/components/schemas/HostCounters" }
        guest: { $ref: "#/components/schemas/GuestCounters" }
    Figures:
      type: object
      properties:
        milliseconds: { type: integer }
        exits: { type: integer, description: Kicks and trapped accesses }
        ioctls: { type: integer }
        maps: { type: integer }
        reuses: { type: integer }
        evictions_at_cap: { type: integer }
        evictions_when_idle: { type: integer }
        bytes_copied: { type: integer }
    Load:
      type: object
      properties:
        milliseconds: { type: integer }
        maps_out: { type: integer }
        maps_in: { type: integer }
        reuses: { type: integer }
        packets_out: { type: integer }
        packets_in: { type: integer }
        bytes_out: { type: integer }
        bytes_in: { type: integer }
        exits: { type: integer }
        host_changes: { type: integer, description: Mappings that the host made or removed }
        bytes_copied: { type: integer }
        maps_in_place: { type: integer, description: Maps that bounce did not copy }
        evictions_at_cap: { type: integer }
        evictions_when_idle: { type: integer }
    Device:
      type: object
      required: [host_address, guest_address, dma]
      properties:
        host_address: { type: string }
        guest_address: { type: string }
        host_iommu: { type: string, enum: [type1, iommufd] }
        domain: { type: [integer, "null"] }
        dma: { type: string, enum: [blocked, translated, all-ram, quarantined] }
        faults: { type: [integer, "null"] }
        missing_vectors: { type: integer, description: The interrupt vectors that the guest uses and the host could not provide }
        profile: { type: [string, "null"] }
        trapped: { type: [string, "null"], enum: [receive-doorbells, doorbells, registers, null] }
        stopped_queues: { type: array, items: { type: string }, description: "After a rejection, until the driver sets them up again" }
        kept_in_place: { type: integer, description: Those of its IOMMU group }
        driver: { type: [string, "null"], description: "Its driver in the guest, by the frontend's word" }
        numa_node: { type: [integer, "null"] }
        in_user_space: { type: boolean, description: Whether a process of the guest has the device }
        traffic:
          type: [object, "null"]
          description: What the guest's kernel has counted, as of the last second. Null without a frontend, or until a network interface has been up.
          properties:
            sent: &flow { type: object, properties: { packets: { type: integer }, bytes: { type: integer }, drops: { type: integer } } }
            received: *flow
        copying: &copying
          type: [object, "null"]
          description: What the policy copies for that driver. Null without a driver, or if the policy copies nothing.
          required: [copied, in_place, reason, maps_in_place]
          properties:
            copied: &kinds
              type: array
              items: { type: string, enum: [transmit, receive-buffers, receive-pages, xdp-pages, reads, writes, kernel-writes, other, shared] }
            in_place: *kinds
            reason: { type: string, description: Why those in place are not copied }
            maps_in_place: { type: integer, description: "For its IOMMU group, since the frontend started" }
    Rejection:
      type: object
      required: [device, queue, address, cause, reason]
      properties:
        device: { type: string }
        queue: { type: [string, "null"] }
        address: { type: integer, description: "Of the buffer or ring as the driver knows it, or the register's offset" }
        cause: &cause
          type: string
          enum: [not-granted, past-grant, wrong-direction, replay, revoked, malformed, ring-is-live, growth, closed-register, unmappable]
        reason: { type: string }
    HostCounters:
      type: object
      description: Since launch
      properties:
        exits: { type: integer, description: Kicks of a request queue }
        requests: { type: integer }
        reports: { type: integer, description: "The requests among them in which the frontend says which drivers it has and what they hold, or gives memory back" }
        maps: { type: integer }
        unmaps: { type: integer }
        map_ioctls: { type: integer }
        unmap_ioctls: { type: integer }
        refused: { type: integer, description: Requests that failed }
        refused_at_limit: { type: integer }
        flush_sizes: { type: array, items: { type: integer }, description: Entry n counts the requests that removed from 2^n to 2^(n+1) - 1 mappings }
        register_exits: { type: integer, description: Trapped accesses to assigned devices }
        doorbells: { type: integer, description: The doorbells among them }
        queued_maps: { type: integer, description: Maps that waited for a doorbell }
        withheld_doorbells: { type: integer, description: Doorbells that waited for a map }
        descriptors: { type: integer, description: Those that passed validation }
        rejected: { type: integer, description: Descriptors and register writes that did not }
        switches: { type: integer }
        leaked_buffers: { type: integer, description: "Those that unbound drivers left mapped, and the frontend dropped" }
        evictions_at_cap: { type: integer, description: "Under software, pages that went to make room" }
        evictions_when_idle: { type: integer, description: Those that went for their idle time }
    GuestCounters:
      type: [object, "null"]
      description: The frontend's own word, since it started. Null without it.
      properties:
        maps: { $ref: "#/components/schemas/ByDirection" }
        reuses: { $ref: "#/components/schemas/ByDirection", description: Maps that needed nothing from the host }
        unmaps: { type: integer }
        failures: { type: integer, description: Maps that failed }
        exits: { type: integer }
        flushes: { type: integer }
        flushed: { type: integer, description: The mappings in those flushes }
        evictions: { type: integer, description: Pages that left the cache or the pools }
        evictions_when_idle: { type: integer, description: Those of them that left for their idle time }
        bytes_copied: { type: integer }
        take_backs: { type: integer, description: Queued unmaps that were cancelled }
        pool_misses: { type: integer, description: Visits to the allocator's shared pool }
        mapped_bytes: { type: integer }
        in_place: { type: integer, description: Buffers that bounce did not copy }
    ByDirection:
      type: object
      properties: { to_device: { type: integer }, from_device: { type: integer }, both_ways: { type: integer } }
    Usability:
      type: object
      required: [policy, usable]
      properties:
        policy: { type: string }
        usable: { type: boolean }
        switch: { type: [string, "null"], enum: [live, drain, restart, null], description: How a switch to it would go }
        reason: { type: [string, "null"] }
        devices:
          type: array
          description: What it would copy for each device that has a driver. Empty unless the policy copies.
          items:
            type: object
            required: [host_address, driver, copying]
            properties:
              host_address: { type: string }
              driver: { type: string }
              copying: *copying
    Switched:
      type: object
      required: [from, to, outcome]
      properties:
        from: { type: string }
        to: { type: string }
        outcome: &outcome { type: string, enum: [done, refused, timed-out] }
        switch: { type: string, enum: [live, drain, restart], description: Of a dry run that would fit }
        way_back: { type: string, enum: [live, drain, restart], description: "Of a trial: how the tenant will go back" }
        pause_ms: { type: integer, description: "From the stop of the guest's NICs until their links were back, or 0" }
        kept_in_place: { type: integer }
        reason: { type: string }
    Event:
      type: object
      required: [tenant, sequence, time_ms, event]
      properties:
        tenant: { type: string }
        sequence: { type: integer, description: From 1. A gap means that the reader fell behind. }
        time_ms: { type: integer, description: Since 1970 }
        event:
          type: string
          enum: [booted, crashed, reboot-loop, paused, resumed, woken, upgraded, ended, device-added, device-removed, device-recalled, device-error,
            driver-started, driver-stopped, in-force, switch-started, switch-ended, rejection, fault, quarantine, leak, disk-full, disk-has-room, stopping]
        boots: { type: integer, description: Of booted }
        delay_ms: { type: integer, description: "Of reboot-loop, how long the next boot waits" }
        exit_code: { type: integer, description: "Of ended, which is a tenant's last" }
        policy: { type: [string, "null"], description: Of driver-started and in-force }
        disk: { type: string, description: Of disk-full and disk-has-room }
        from: { type: string, description: Of a switch }
        to: { type: string }
        outcome: *outcome
        pause_ms: { type: integer }
        kept_in_place: { type: integer }
        buffers: { type: integer, description: Of a leak }
        reason: { type: [string, "null"] }
        device: { type: string }
        address: { type: integer }
        direction: { type: string, enum: [read, write], description: Of a fault }
        queue: { type: [string, "null"], description: Of a rejection }
        cause: *cause
