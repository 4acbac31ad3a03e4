//! Holds JSON against `docs/openapi.yaml`. It is stricter than a validator: a field that the file
//! does not describe fails too.

use std::sync::LazyLock;

use serde_json::{Value, json};

pub fn description() -> &'static Value {
    static PARSED: LazyLock<Value> =
        LazyLock::new(|| serde_norway::from_str(include_str!("../../docs/openapi.yaml")).unwrap());
    &PARSED
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn check(value: &Value, schema: &Value) -> Result<(), String> {
    if let Some(reference) = schema["$ref"].as_str() {
        return check(value, description().pointer(&reference[1..]).ok_or(reference)?);
    }
    let allows = |list: &Value, item: &Value| {
        list == item || list.as_array().is_some_and(|all| all.contains(item))
    };
    if !allows(&schema["type"], &kind(value).into())
        || schema["enum"].is_array() && !allows(&schema["enum"], value)
    {
        return Err(format!("{value} is not {schema}"));
    }
    value.as_array().into_iter().flatten().try_for_each(|item| check(item, &schema["items"]))?;
    let Some(fields) = value.as_object() else { return Ok(()) };
    let mut required =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    required.try_for_each(|name| fields.get(name).map(drop).ok_or(format!("{name} is missing")))?;
    fields.iter().try_for_each(|(name, field)| {
        let schema = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
        check(field, schema).map_err(|problem| format!("{name}: {problem}"))
    })
}

#[track_caller]
pub fn assert_conforms(value: &Value, schema: &Value) {
    assert_eq!(check(value, schema), Ok(()), "{value}");
}

/// By the name of one of the file's schemas.
#[track_caller]
pub fn assert_is(value: &Value, name: &str) {
    assert_conforms(value, &json!({ "$ref": format!("#/components/schemas/{name}") }));
}

#[test]
fn what_the_file_does_not_say_fails() {
    let usability = &description()["components"]["schemas"]["Usability"];
    assert_eq!(
        check(&json!({ "policy": "shared", "usable": true, "reason": null }), usability),
        Ok(())
    );
    for wrong in [
        json!({ "policy": "shared" }),
        json!({ "policy": 1, "usable": true }),
        json!({ "policy": "", "usable": true, "new": 1 }),
    ] {
        assert!(check(&wrong, usability).is_err(), "{wrong}");
    }
}
