//! A tool server's settings, from its TOML file and the flags that override it.

use crate::{args::ToolServerOptions, commands::grants, files};
use anyhow::{Result, bail, ensure};
use coppice_proto::api::ToolServerSpec;
use toml::Value;

pub fn of(options: ToolServerOptions) -> Result<ToolServerSpec> {
    let ToolServerOptions { name: _, url, secret, file, template, image, env, memory, reach, command } =
        options;
    let read = file.map(|path| files::read("the tool server's settings", &path, |text| parse(&text)));
    let mut spec = read.transpose()?.unwrap_or_default();
    if url.is_some() || !command.is_empty() {
        (spec.url, spec.command) = (url, command);
    }
    if template.is_some() || image.is_some() {
        (spec.template, spec.image) = (template, image);
    }
    if let Some(grant) = grants::given(reach)? {
        spec.grant = Some(serde_json::to_string(&grant)?);
    }
    spec.secret = secret.or(spec.secret);
    spec.memory_bytes = memory.or(spec.memory_bytes);
    spec.env.extend(env);
    Ok(spec)
}

fn parse(text: &str) -> Result<ToolServerSpec> {
    let table: toml::Table = toml::from_str(text)?;
    ensure!(!table.is_empty(), "it is empty; to register the server with no terms, leave out --file");
    table.iter().try_for_each(|(name, value)| check_fits_json(name, value))?;
    let spec: ToolServerSpec = toml::from_str(text)?;
    let is_table = |json: &Option<String>| json.as_ref().is_none_or(|json| json.starts_with('{'));
    ensure!(is_table(&spec.grant), "write `grant` as a table, or name its file with --grant");
    for (name, terms) in &spec.tools {
        let calls = terms.before.iter().chain(&terms.after).filter_map(|condition| condition.call.as_ref());
        let is_right = calls.chain(&terms.compensation).all(|step| is_table(&step.args));
        ensure!(
            is_right,
            "in `tools.{name}`, write the `args` of each call as a table, without quotes around it"
        );
    }
    Ok(spec)
}

/// These would turn into other values, with no error, in a field that holds JSON.
pub fn check_fits_json(path: &str, value: &Value) -> Result<()> {
    match value {
        Value::Datetime(date) => bail!("`{path}` is a date; put {date} in quotes"),
        Value::Float(number) if !number.is_finite() => bail!("`{path}` is {number}; write a finite number"),
        Value::Array(items) => items.iter().try_for_each(|item| check_fits_json(path, item)),
        Value::Table(table) => {
            table.iter().try_for_each(|(name, value)| check_fits_json(&format!("{path}.{name}"), value))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_steps_arguments_are_a_table_that_json_can_hold() {
        let parse = |args| {
            super::parse(&format!("[tools.book]\ncompensation = {{ tool = 'cancel', args = {args} }}"))
        };
        let spec = parse("{ id = '${/json/id}' }").unwrap();
        let step = spec.tools["book"].compensation.as_ref().unwrap();
        assert_eq!(step.args.as_deref(), Some(r#"{"id":"${/json/id}"}"#));
        for (args, saying) in
            [("'{}'", "as a table"), ("{ on = 2027-01-01 }", "in quotes"), ("{ n = nan }", "finite")]
        {
            assert!(parse(args).unwrap_err().to_string().contains(saying), "{args}");
        }
    }
}
