//! A running tenant as a tenant file, which a snapshot has beside its guest.

use std::path::Path;

use serde_json::{Map, Value};

use crate::config::check::describe_limits;
use crate::config::spec::keys_in;
use crate::config::{Places, TenantSpec, spelling};

const PATHS: [&str; 3] = ["kernel", "initramfs", "firmware"];
const HAVE_PATHS: [&str; 4] = ["disks", "serial", "net", "vsock"];

fn with_whole_paths(key: &str, value: Value, folder: &Path) -> anyhow::Result<Value> {
    Ok(match value {
        Value::Array(items) => items
            .into_iter()
            .map(|it| with_whole_paths(key, it, folder))
            .collect::<Result<_, _>>()?,
        Value::String(path) if PATHS.contains(&key) => folder.join(path).to_string_lossy().into(),
        Value::String(text) if HAVE_PATHS.contains(&key) => {
            spelling::spelt_out(&text, "", folder)?.into()
        }
        Value::Object(mut fields) => {
            fields.retain(|_, it| !it.is_null());
            fields.into()
        }
        other => other,
    })
}

/// `folder` is where the tenant's relative paths start. Labels are left out: a file cannot have all that a flag can.
pub fn render(spec: &TenantSpec, folder: &Path) -> anyhow::Result<String> {
    let keys = keys_in(Places::FILE).filter(|key| (key.is_set)(spec) && key.name != "labels");
    let values = keys
        .map(|key| (key.name, (key.to_json)(spec)))
        .chain(describe_limits(&spec.limits).map(|it| ("limits", it)));
    let whole = values.map(|(key, value)| Ok((key.into(), with_whole_paths(key, value, folder)?)));
    Ok(format!("version = 1\n{}", toml::to_string(&whole.collect::<anyhow::Result<Map<_, _>>>()?)?))
}

#[test]
fn a_rendered_tenant_reads_back_as_itself_from_any_folder() {
    let text = "version = 1\nname = 't1'\nkernel = 'k'\ncmdline = 'a=\"b c\"'\ndisks = ['d,readonly=on']\nserial = 'file=log'
        devices = ['pf=3:0.0,vlan=7']\naffinity = 3\nno_reboot = true\n[limits]\nmax_pinned = '1G'";
    let parse = |text: &str, folder: &str| {
        super::parse(&super::Text::decode(text.as_bytes()).unwrap(), folder.as_ref()).unwrap()
    };
    let rendered = render(&parse(text, ""), "/home".as_ref()).unwrap();
    assert_eq!(rendered, render(&parse(text, "/home"), "/other".as_ref()).unwrap());
    assert_eq!(rendered, render(&parse(&rendered, "/other"), "/other".as_ref()).unwrap());
    assert!(
        rendered.contains("path=/home/d,readonly=on") && rendered.contains("max_pinned"),
        "{rendered}"
    );
}
