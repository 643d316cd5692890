//! From one stage's instructions to the steps that change its disk, and the settings that it ends with.

use super::{
    Dockerfile,
    lines::Instruction,
    words::{self, Quoting, Variables},
};
use crate::{Config, Digest, Result, absolute};
use coppice_proto::builder::{Copy, MakeDirectory, Mount, Run};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_SOURCES: usize = 256;
const MAX_MOUNTS: usize = 64;
const MAX_PATH: usize = 4095;
/// The first slot holds the disk that the step changes.
const MAX_BINDS: usize = coppice_proto::MAX_VOLUMES - 1;

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Stage(usize),
    /// A template's name or an image's reference.
    Image(String),
}

#[derive(Debug, PartialEq)]
pub enum Source {
    Context,
    Disk(Origin),
    Text(String),
    Url(String, Option<Digest>),
}

/// The slots in its messages are left for whoever finds the sources.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// With the source of each mount that has one.
    Run {
        run: Run,
        sources: Vec<Option<Source>>,
        offline: bool,
    },
    Copy(Copy, Source),
    MakeDirectory(MakeDirectory),
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    pub text: String,
    pub action: Action,
}

/// What a stage hands to those that start from it.
#[derive(Clone, Default)]
pub struct State {
    pub config: Config,
    /// Its environment and its arguments. Of two with one name the later wins, as in BuildKit.
    variables: Variables,
}

impl From<Config> for State {
    fn from(mut config: Config) -> State {
        config.env.entry("PATH".into()).or_insert_with(|| PATH.into());
        State { variables: config.env.clone(), config }
    }
}

pub(super) fn is_url(text: &str) -> bool {
    ["http://", "https://"].iter().any(|start| text.trim_start_matches('"').starts_with(start))
}

pub(super) struct MountFlag<'a> {
    pub is_bind: bool,
    pub from: Option<&'a str>,
    source: &'a str,
    target: &'a str,
}

pub(super) fn mounts(instruction: &Instruction) -> Result<Vec<MountFlag<'_>>> {
    let mut mounts = Vec::new();
    for (_, flag) in instruction.flags.iter().filter(|it| it.0 == "mount") {
        let flag = flag.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(flag);
        let field = |names: &[&str]| {
            flag.split(',')
                .filter_map(|it| it.split_once('='))
                .find(|it| names.contains(&it.0))
                .map(|it| it.1)
        };
        let is_bind = match field(&["type"]).unwrap_or("bind") {
            "bind" => true,
            "cache" | "tmpfs" if field(&["from"]).is_none() => false,
            "secret" | "ssh" => {
                return Err(instruction
                    .error("no secret enters a build; name it in the build's grant, and the gate adds it"));
            }
            _ => return Err(instruction.error(format!("--mount={flag:.80} is not supported"))),
        };
        let target = field(&["target", "dst", "destination"])
            .ok_or_else(|| instruction.error("a mount needs a target"))?;
        mounts.push(MountFlag {
            is_bind,
            from: field(&["from"]),
            source: field(&["source", "src"]).unwrap_or("."),
            target,
        });
    }
    if mounts.len() > MAX_MOUNTS
        || mounts.iter().filter(|it| it.is_bind && it.from.is_some()).count() > MAX_BINDS
    {
        return Err(instruction
            .error(format!("a step has at most {MAX_MOUNTS} mounts, and {MAX_BINDS} from other stages")));
    }
    Ok(mounts)
}

impl Dockerfile {
    /// The sources of a `COPY` or `ADD`, then its destination, as they are written.
    pub(super) fn paths(&self, instruction: &Instruction) -> Result<Vec<String>> {
        let spelt =
            || words::split(&instruction.arguments, self.escape).into_iter().map(String::from).collect();
        let paths = Some(instruction.json().unwrap_or_else(spelt))
            .filter(|paths| (2..=MAX_SOURCES + 1).contains(&paths.len()));
        paths.ok_or_else(|| {
            instruction
                .error(format!("{} takes 1 to {MAX_SOURCES} sources and a destination", instruction.keyword))
        })
    }

    /// Takes `state` from that of the stage's base to its own.
    pub fn plan(&self, stage: usize, state: &mut State) -> Result<Vec<Step>> {
        let (mut steps, mut has_cmd) = (Vec::new(), false);
        for instruction in &self.stages[stage].instructions {
            self.check_size(instruction, &state.variables)?;
            let line = Line { file: self, instruction, variables: state.variables.clone(), stage };
            let (config, mut actions) = (&mut state.config, Vec::new());
            match &*instruction.keyword {
                "ARG" => self.declare(instruction, &mut state.variables)?,
                "ENV" => line.set(&mut config.env, &mut state.variables)?,
                "USER" => config.user = line.expand(&instruction.arguments)?,
                "SHELL" => {
                    let shell = instruction.json().filter(|it| !it.is_empty());
                    config.shell = shell.ok_or_else(|| instruction.error("SHELL takes a JSON array"))?;
                }
                "CMD" => (config.cmd, has_cmd) = (line.command(config), true),
                "ENTRYPOINT" => {
                    config.entrypoint = line.command(config);
                    // The base's was meant for the base's entry point.
                    config.cmd.retain(|_| has_cmd);
                }
                "WORKDIR" => {
                    config.workdir = absolute(&config.workdir, &line.expand(&instruction.arguments)?);
                    let (path, user) = (config.workdir.clone(), config.user().into());
                    actions.push(Action::MakeDirectory(MakeDirectory { path, user }));
                }
                "RUN" => actions.push(line.run(config)?),
                "COPY" | "ADD" => actions = line.copies(config)?,
                // The rest only describe a container.
                _ => {}
            }
            // Each step holds a copy of these.
            self.spend(instruction, config.workdir.len() + config.user.len() + config.shell.concat().len())?;
            steps.extend(actions.into_iter().map(|action| Step {
                line: instruction.line,
                text: instruction.text.clone(),
                action,
            }));
        }
        Ok(steps)
    }
}

/// An instruction, with the variables that hold at it.
struct Line<'a> {
    file: &'a Dockerfile,
    instruction: &'a Instruction,
    variables: Variables,
    stage: usize,
}

fn in_shell(config: &Config, script: String) -> Vec<String> {
    let shell =
        if config.shell.is_empty() { vec!["/bin/sh".into(), "-c".into()] } else { config.shell.clone() };
    shell.into_iter().chain([script]).collect()
}

impl Line<'_> {
    fn expand(&self, word: &str) -> Result<String> {
        self.file.expand(self.instruction, word, &self.variables)
    }

    fn flag(&self, name: &str) -> Result<Option<String>> {
        self.instruction.flag(name).map(|value| self.expand(value)).transpose()
    }

    fn source(&self, from: Option<&str>) -> Result<Source> {
        from.map_or(Ok(Source::Context), |from| {
            self.file.origin(self.instruction, from, self.stage).map(Source::Disk)
        })
    }

    fn command(&self, config: &Config) -> Vec<String> {
        self.instruction.json().unwrap_or_else(|| in_shell(config, self.instruction.arguments.clone()))
    }

    /// Takes `NAME=VALUE` any number of times, or `NAME VALUE` once.
    fn set(&self, env: &mut Variables, variables: &mut Variables) -> Result<()> {
        let (arguments, escape) = (&self.instruction.arguments, self.file.escape);
        let pairs = match words::first(arguments, escape) {
            (name, value) if !name.contains('=') => vec![Some((name, value)).filter(|_| !value.is_empty())],
            _ => words::split(arguments, escape).iter().map(|word| word.split_once('=')).collect(),
        };
        for pair in pairs {
            let (name, value) = pair.filter(|it| !it.0.is_empty()).ok_or_else(|| {
                self.instruction.error("write ENV NAME=VALUE, with quotes around a value that has spaces")
            })?;
            let (name, value) = (self.expand(name)?, self.expand(value)?);
            env.insert(name.clone(), value.clone());
            variables.insert(name, value);
            self.file.check_size(self.instruction, variables)?;
        }
        Ok(())
    }

    fn run(&self, config: &Config) -> Result<Action> {
        let Instruction { arguments, heredocs, .. } = self.instruction;
        let (user, workdir) = (config.user().into(), absolute(&config.workdir, ""));
        let mut run = Run { env: self.variables.clone(), user, workdir, ..Run::default() };
        let is_bare = arguments
            .strip_prefix("<<")
            .is_some_and(|it| !it.trim_start_matches(['-', ' ']).contains([' ', '\t', '>', '|']));
        match &heredocs[..] {
            [] => run.argv = self.command(config),
            [only] if is_bare && only.content.starts_with("#!") => run.script = only.content.clone(),
            [only] if is_bare => run.argv = in_shell(config, only.content.clone()),
            all => {
                let script = all
                    .iter()
                    .fold(arguments.clone(), |script, it| format!("{script}\n{}{}", it.content, it.name));
                run.argv = in_shell(config, script);
            }
        }
        if run.argv.is_empty() && run.script.is_empty() {
            return Err(self.instruction.error("RUN needs a command"));
        }
        let mut sources = Vec::new();
        for mount in mounts(self.instruction)? {
            let target = absolute(&config.workdir, &self.expand(mount.target)?);
            self.file.spend(self.instruction, target.len())?;
            run.mounts.push(Mount { target, source: None, path: self.expand(mount.source)? });
            sources.push(mount.is_bind.then(|| self.source(mount.from)).transpose()?);
        }
        let offline = match self.flag("network")?.as_deref() {
            None | Some("default" | "host") => false,
            Some("none") => true,
            Some(other) => {
                return Err(self.instruction.error(format!("--network={other:.80} is not supported")));
            }
        };
        Ok(Action::Run { run, sources, offline })
    }

    /// Paths make one step, and each heredoc and URL another.
    fn copies(&self, config: &Config) -> Result<Vec<Action>> {
        let (instruction, is_add) = (self.instruction, self.instruction.keyword == "ADD");
        let mut paths = self.file.paths(instruction)?;
        // In JSON, quotes and escapes have been read already.
        let quoting = if instruction.json().is_some() { Quoting::Heredoc } else { Quoting::Outside };
        let expand = |text: &str, quoting| {
            words::expand(text, self.file.escape, quoting, &self.variables, &self.file.budget)
                .map_err(|why| instruction.error(why))
        };
        let written = expand(&paths.pop().unwrap_or_default(), quoting)?;
        let is_directory = paths.len() > 1 || matches!(written.rsplit('/').next(), Some("" | "." | ".."));
        let octal = |text: String| {
            let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
            mode.ok_or_else(|| {
                instruction.error(format!("--chmod takes octal permissions such as 755, not {text:.80}"))
            })
        };
        let copy = Copy {
            destination: absolute(&config.workdir, &written) + if is_directory { "/" } else { "" },
            owner: self.flag("chown")?.unwrap_or_default(),
            mode: self.flag("chmod")?.map(octal).transpose()?,
            ..Copy::default()
        };
        let checksum =
            self.flag("checksum")?.map(|it| it.parse()).transpose().map_err(|why| instruction.error(why))?;
        let (mut heredocs, mut actions) = (instruction.heredocs.iter(), Vec::new());
        for path in paths {
            self.file.spend(instruction, copy.destination.len() + copy.owner.len() + 1024)?;
            let one =
                |name: &str, source| Action::Copy(Copy { paths: vec![name.into()], ..copy.clone() }, source);
            if let Some(heredoc) = path.starts_with("<<").then(|| heredocs.next()).flatten() {
                let content = if heredoc.expands {
                    expand(&heredoc.content, Quoting::Heredoc)?
                } else {
                    heredoc.content.clone()
                };
                actions.push(one(&heredoc.name, Source::Text(content)));
                continue;
            }
            let path = expand(&path, quoting)?;
            if path.len() > MAX_PATH && !is_url(&path) {
                return Err(instruction.error(format!("a path is over the limit of {MAX_PATH} bytes")));
            }
            let address = path.split(['?', '#']).next().unwrap_or_default();
            if is_add
                && (path.starts_with("git@")
                    || path.starts_with("git://")
                    || (is_url(&path) && address.ends_with(".git")))
            {
                return Err(instruction.error("ADD of a git repository is not supported; use RUN git clone"));
            }
            match actions.last_mut() {
                _ if is_url(&path) && !is_add => return Err(instruction.error("COPY takes no URL; use ADD")),
                _ if is_url(&path) => {
                    let name = address.rsplit('/').next().filter(|it| !matches!(*it, "" | "." | ".."));
                    actions
                        .push(one(name.unwrap_or("download"), Source::Url(path.clone(), checksum.clone())));
                }
                _ if checksum.is_some() => return Err(instruction.error("--checksum is only for a URL")),
                Some(Action::Copy(earlier, Source::Context | Source::Disk(_))) => earlier.paths.push(path),
                _ => {
                    let copy = Copy { paths: vec![path], extract: is_add, ..copy.clone() };
                    actions.push(Action::Copy(copy, self.source(instruction.flag("from"))?));
                }
            }
        }
        Ok(actions)
    }
}
