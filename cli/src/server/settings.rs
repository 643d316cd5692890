//! The configuration's keys. Each line of `settings.txt` has one, its default and its meaning.

fn settings() -> impl Iterator<Item = (&'static str, &'static str)> {
    include_str!("settings.txt").lines().filter_map(|line| line.split_once(" | "))
}

pub fn keys() -> impl Iterator<Item = &'static str> {
    settings().map(|it| it.0)
}

#[cfg(test)]
mod tests {
    const OPENING: &str = "# Configuration

`--config FILE` names a TOML file, in which `node.vmm` is `vmm` under `[node]`. Paths are relative to it, and an unknown key is an error.
Each key can also be set as `COPPICE_SECTION_KEY`, such as `COPPICE_NODE_VMM=qemu`, with lists and tables written as in TOML, or lists with commas.
Flags win over the environment, and that over the file.

| Key | Default | Meaning |
|---|---|---|
";

    #[test]
    fn the_reference_has_every_key() {
        let rows = String::from_iter(super::settings().map(|(key, rest)| format!("| `{key}` | {rest} |\n")));
        coppice_tests::assert_generated("configuration.md", &format!("{OPENING}{rows}"));
    }
}
