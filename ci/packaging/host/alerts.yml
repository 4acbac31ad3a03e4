# Example rules for Prometheus.
groups:
  - name: ringfence
    rules:
      - alert: RingfenceTenantHung
        expr: ringfence_tenant_up == 0
        for: 1m
        annotations:
          summary: "{{ $labels.tenant }} does not answer"
      - alert: RingfencePolicyNotInForce
        expr: ringfence_policy_as_requested == 0
        for: 5m
        annotations:
          summary: "{{ $labels.tenant }} lacks its requested policy; ringfence status says why"
      - alert: RingfenceDmaBlocked
        expr: increase(ringfence_faults_total[5m]) > 0 or increase(ringfence_rejections_total[5m]) > 0
        annotations:
          summary: "A device of {{ $labels.tenant }} was aimed at memory that it may not reach"
      - alert: RingfenceDeviceQuarantined
        expr: ringfence_quarantined == 1
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.tenant }} has lost its DMA"
      - alert: RingfenceFaultsUnknown
        expr: ringfence_faults_known == 0
        for: 5m
        annotations:
          summary: "{{ $labels.tenant }} hears of no faults; start ringfence-faults.service"
      - alert: RingfenceNearPinLimit
        expr: ringfence_pinned_bytes / ringfence_pin_limit_bytes > 0.9
        for: 10m
        annotations:
          summary: "{{ $labels.tenant }} has pinned over 90% of what it may"
      - alert: RingfenceLimitHit
        expr: increase(ringfence_limit_hits_total[5m]) > 0
        for: 10m
        annotations:
          summary: "Maps of {{ $labels.tenant }} keep meeting the limit {{ $labels.limit }}"
      - alert: RingfenceDiskFull
        expr: ringfence_full_disks > 0
        annotations:
          summary: "The guest of {{ $labels.tenant }} waits for room on the host"
      - alert: RingfenceGuestCrashed
        expr: ringfence_guest_state{state="crashed"} == 1 or increase(ringfence_crashes_total[5m]) > 0
        annotations:
          summary: "The guest of {{ $labels.tenant }} has panicked; ringfence logs shows why"
      - alert: RingfenceRebootLoop
        expr: increase(ringfence_boots_total[10m]) > 4
        annotations:
          summary: "The guest of {{ $labels.tenant }} keeps rebooting"
