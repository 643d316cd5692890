//! Dockerfiles: their stages, and which of those a target needs. There is no I/O here.

mod lines;
mod plan;
mod words;

pub use lines::MAX_DOCKERFILE;
pub use plan::{Action, Origin, Source, State, Step};

use crate::{Error, Result};
use lines::Instruction;
use std::collections::BTreeSet;
use words::{Budget, Quoting, Variables};

/// Fills in the variables of a text in which quotes mean nothing.
pub fn expand(text: &str, variables: &Variables) -> std::result::Result<String, String> {
    words::expand(text, '\\', Quoting::Heredoc, variables, &Budget::default())
}

const MAX_VARIABLES: usize = 256 << 10;
/// Each instruction that is taken, with its flags.
const KNOWN: [(&str, &[&str]); 17] = [
    ("FROM", &["platform"]),
    ("ARG", &[]),
    ("ENV", &[]),
    ("RUN", &["mount", "network"]),
    ("COPY", &["from", "chown", "chmod", "link"]),
    ("ADD", &["chown", "chmod", "link", "checksum"]),
    ("USER", &[]),
    ("WORKDIR", &[]),
    ("SHELL", &[]),
    ("CMD", &[]),
    ("ENTRYPOINT", &[]),
    ("LABEL", &[]),
    ("MAINTAINER", &[]),
    ("EXPOSE", &[]),
    ("VOLUME", &[]),
    ("STOPSIGNAL", &[]),
    ("HEALTHCHECK", &["interval", "timeout", "start-period", "start-interval", "retries"]),
];
const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];

pub struct Stage {
    pub line: usize,
    pub text: String,
    pub base: Origin,
    name: Option<String>,
    platform: String,
    instructions: Vec<Instruction>,
}

pub struct Dockerfile {
    pub stages: Vec<Stage>,
    escape: char,
    /// The arguments that the caller gave.
    given: Variables,
    /// Those declared before the first stage.
    global: Variables,
    budget: Budget,
}

fn check(instruction: &Instruction) -> Result<()> {
    let keyword = &instruction.keyword;
    let Some((_, flags)) = KNOWN.iter().find(|it| it.0 == keyword) else {
        return Err(instruction.error(match &**keyword {
            "ONBUILD" => "ONBUILD is not supported".into(),
            _ => format!("{} is not an instruction", crate::quoted(keyword)),
        }));
    };
    if let Some((flag, _)) = instruction.flags.iter().find(|it| !flags.contains(&&*it.0)) {
        return Err(instruction.error(format!("{keyword} --{flag:.80} is not supported")));
    }
    if instruction.arguments.is_empty() {
        return Err(instruction.error(format!("{keyword} needs an argument")));
    }
    Ok(())
}

impl Dockerfile {
    pub fn parse(text: &str, given: &Variables) -> Result<Dockerfile> {
        let (instructions, escape) = lines::read(text)?;
        instructions.iter().try_for_each(check)?;
        let of_platform = |side| PLATFORM.map(|(name, value)| (format!("{side}{name}"), value.into()));
        let global = ["TARGET", "BUILD"].into_iter().flat_map(of_platform).collect();
        let mut file = Dockerfile {
            stages: Vec::new(),
            escape,
            given: given.clone(),
            global,
            budget: Budget::default(),
        };
        for instruction in instructions {
            match (&*instruction.keyword, file.stages.last_mut()) {
                ("FROM", _) => file.stages.push(file.stage(&instruction)?),
                (_, Some(stage)) => stage.instructions.push(instruction),
                ("ARG", None) => {
                    let mut global = file.global.clone();
                    file.declare(&instruction, &mut global)?;
                    file.global = global;
                }
                _ => return Err(instruction.error("only ARG can come before the first FROM")),
            }
        }
        if file.stages.is_empty() {
            return Err(Error::Line(1, "the Dockerfile has no FROM".into()));
        }
        Ok(file)
    }

    fn expand(&self, instruction: &Instruction, word: &str, variables: &Variables) -> Result<String> {
        words::expand(word, self.escape, Quoting::Outside, variables, &self.budget)
            .map_err(|why| instruction.error(why))
    }

    fn spend(&self, instruction: &Instruction, bytes: usize) -> Result<()> {
        self.budget.spend(bytes).map_err(|why| instruction.error(why))
    }

    fn check_size(&self, instruction: &Instruction, variables: &Variables) -> Result<()> {
        let bytes = variables.iter().map(|(name, value)| name.len() + value.len() + 64).sum();
        if bytes > MAX_VARIABLES {
            return Err(
                instruction.error(format!("the variables are over the limit of {} KiB", MAX_VARIABLES >> 10))
            );
        }
        self.spend(instruction, bytes)
    }

    /// Carries out an `ARG`.
    fn declare(&self, instruction: &Instruction, variables: &mut Variables) -> Result<()> {
        for word in words::split(&instruction.arguments, self.escape) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let value = match (self.given.get(name), default) {
                (None, Some(default)) => Some(self.expand(instruction, default, variables)?),
                (given, _) => given.or(self.global.get(name)).cloned(),
            };
            variables.extend(value.map(|value| (name.into(), value)));
            self.check_size(instruction, variables)?;
        }
        Ok(())
    }

    fn stage(&self, from: &Instruction) -> Result<Stage> {
        let (image, name) = match words::split(&from.arguments, self.escape)[..] {
            [image] => (image, None),
            [image, keyword, name] if keyword.eq_ignore_ascii_case("as") => {
                (image, Some(name.to_ascii_lowercase()))
            }
            _ => {
                return Err(
                    from.error("write FROM IMAGE or FROM IMAGE AS NAME; a comment needs a line of its own")
                );
            }
        };
        if name.as_deref().is_some_and(|name| self.stage_called(name).is_some()) {
            return Err(from.error("an earlier stage has that name"));
        }
        let image = self.expand(from, image, &self.global)?;
        let base = self.stage_called(&image).map_or(Origin::Image(image), Origin::Stage);
        let platform = self.expand(from, from.flag("platform").unwrap_or_default(), &self.global)?;
        Ok(Stage { line: from.line, text: from.text.clone(), base, name, platform, instructions: Vec::new() })
    }

    fn stage_called(&self, name: &str) -> Option<usize> {
        self.stages
            .iter()
            .position(|stage| stage.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
    }

    /// What a `from` in stage `within` names.
    fn origin(&self, instruction: &Instruction, from: &str, within: usize) -> Result<Origin> {
        let from = self.expand(instruction, from, &self.global)?;
        match from.parse().ok().or_else(|| self.stage_called(&from)) {
            Some(stage) if stage < within => Ok(Origin::Stage(stage)),
            Some(_) => Err(instruction.error(format!("{from:.80} is not an earlier stage"))),
            None => Ok(Origin::Image(from)),
        }
    }

    /// What a stage's instructions read, apart from its base. `None` is the context.
    fn sources(&self, index: usize) -> Result<Vec<Option<Origin>>> {
        let mut sources = Vec::new();
        for instruction in &self.stages[index].instructions {
            let mut froms: Vec<_> =
                plan::mounts(instruction)?.iter().filter(|it| it.is_bind).map(|it| it.from).collect();
            if ["COPY", "ADD"].contains(&&*instruction.keyword) {
                let paths = self.paths(instruction)?;
                let reads =
                    paths[..paths.len() - 1].iter().any(|it| !it.starts_with("<<") && !plan::is_url(it));
                froms.extend(reads.then(|| instruction.flag("from")));
            }
            for from in froms {
                sources.push(from.map(|from| self.origin(instruction, from, index)).transpose()?);
            }
        }
        Ok(sources)
    }

    /// The stages to build, in order. The last is the target.
    pub fn needed(&self, target: Option<&str>) -> Result<Vec<usize>> {
        let unknown = |name| Error::Image(format!("the Dockerfile has no stage {}", crate::quoted(name)));
        let last = target
            .map_or(Ok(self.stages.len() - 1), |name| self.stage_called(name).ok_or_else(|| unknown(name)))?;
        let mut needed = BTreeSet::from([last]);
        for index in (0..=last).rev() {
            if needed.contains(&index) {
                let Stage { line, platform, .. } = &self.stages[index];
                if !platform.is_empty()
                    && !platform.split('/').any(|part| ["amd64", "x86_64"].contains(&part))
                {
                    return Err(Error::Line(*line, format!("sandboxes run linux/amd64, not {platform:.80}")));
                }
                for origin in self.sources(index)?.iter().flatten().chain([&self.stages[index].base]) {
                    needed.extend(if let Origin::Stage(stage) = origin { Some(*stage) } else { None });
                }
            }
        }
        Ok(needed.into_iter().collect())
    }

    pub fn reads_context(&self, target: Option<&str>) -> Result<bool> {
        self.needed(target)?
            .into_iter()
            .try_fold(false, |reads, index| Ok(reads || self.sources(index)?.contains(&None)))
    }

    pub fn unused_arguments(&self) -> impl Iterator<Item = &String> {
        let declarations =
            self.stages.iter().flat_map(|stage| &stage.instructions).filter(|it| it.keyword == "ARG");
        let declared: BTreeSet<_> = declarations
            .flat_map(|it| words::split(&it.arguments, self.escape))
            .flat_map(|it| it.split('=').next())
            .collect();
        self.given
            .keys()
            .filter(move |name| !declared.contains(name.as_str()) && !self.global.contains_key(*name))
    }

    /// The templates and images that the target is built from.
    pub fn images(&self, target: Option<&str>) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for index in self.needed(target)? {
            for origin in self.sources(index)?.into_iter().flatten().chain([self.stages[index].base.clone()])
            {
                names.extend(if let Origin::Image(name) = origin { Some(name) } else { None });
            }
        }
        Ok(names)
    }
}
