//! Follows a recipe, whose steps are run and cached as a Dockerfile's are.

use super::{
    dockerfile::{Walk, blocking},
    job::{Built, Work, about},
};
use crate::{
    Result,
    service::{Caller, check},
};
use coppice_images::{
    Config, Context, Part, absolute,
    dockerfile::{self, Action, Source, State},
};
use coppice_proto::{
    Code,
    api::{Recipe, RecipeCopy, RecipeStep},
    builder::{Copy, MakeDirectory, Run},
};

const MAX_STEPS: usize = 1000;

/// Returns the tar of each step that has one.
pub(super) fn check(caller: &Caller, recipe: &Recipe) -> Result<Vec<Option<Part>>> {
    check::within("the number of steps", recipe.steps.len(), 0..=MAX_STEPS)?;
    check::path("the base", &recipe.base)?;
    let check_step = |step: &RecipeStep| {
        check::env(&step.env)?;
        let RecipeCopy { source, destination, owner, mode, .. } = step.copy.clone().unwrap_or_default();
        let texts = [
            step.user.clone(),
            step.workdir.clone(),
            step.run_as.clone(),
            owner,
            Some(source),
            Some(destination),
        ];
        texts.iter().flatten().try_for_each(|text| check::path("a user or path", text))?;
        check::within("a mode", mode.unwrap_or(0), 0..=0o7777)?;
        if !step.run.is_empty() {
            check::argv(&step.run)?;
        }
        step.copy.as_ref().map(|copy| Ok(caller.open_blob(&copy.blob)?.1)).transpose()
    };
    recipe.steps.iter().map(|step| check_step(step).map_err(about(format!("{:.200}", step.title)))).collect()
}

/// With no working directory, a step starts where the user's home usually is.
fn directory(config: &Config, user: &str) -> String {
    match (&*config.workdir, user.split(':').next().unwrap_or_default()) {
        ("", "root" | "0") => "/root".into(),
        ("", name) => format!("/home/{name}"),
        (workdir, _) => workdir.into(),
    }
}

fn resolve(config: &Config, path: &str) -> String {
    match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
        Some(rest) => absolute(&directory(&Config::default(), config.user()), &format!(".{rest}")),
        None => absolute(&directory(config, config.user()), path),
    }
}

/// Also makes the step's changes to `config`.
fn plan(step: &RecipeStep, config: &mut Config, context: Option<&Context>) -> Result<Vec<Action>> {
    let (before, mut actions) = (config.env.clone(), Vec::new());
    for (name, value) in &step.env {
        config.env.insert(name.clone(), dockerfile::expand(value, &before).map_err(check::invalid)?);
    }
    check::env(&config.env)?;
    config.user = step.user.as_ref().unwrap_or(&config.user).clone();
    if step.workdir.as_deref() == Some("") {
        config.workdir.clear();
    } else if let Some(workdir) = &step.workdir {
        config.workdir = resolve(config, workdir);
        actions.push(Action::MakeDirectory(MakeDirectory {
            path: config.workdir.clone(),
            user: config.user().into(),
        }));
    }
    if let Some(RecipeCopy { mut source, destination, owner, mode, is_match, .. }) = step.copy.clone() {
        let is_lone = is_match && context.is_some_and(|it| it.is_one_file_in(&source));
        let is_directory =
            (is_match && !is_lone) || matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        source += if is_lone { "/*" } else { "" };
        let copy = Copy {
            paths: vec![source],
            destination: resolve(config, &destination) + if is_directory { "/" } else { "" },
            owner: owner.unwrap_or_else(|| config.user().into()),
            mode,
            ..Copy::default()
        };
        // The mode is for what is copied, and not for the directory that it goes into.
        if is_directory && mode.is_some() {
            actions.push(Action::MakeDirectory(MakeDirectory {
                path: copy.destination.clone(),
                user: copy.owner.clone(),
            }));
        }
        actions.push(Action::Copy(copy, Source::Context));
    }
    if !step.run.is_empty() {
        let user = step.run_as.as_deref().unwrap_or(config.user());
        let run = Run {
            argv: step.run.clone(),
            env: config.env.clone(),
            user: user.into(),
            workdir: directory(config, user),
            ..Run::default()
        };
        actions.push(Action::Run { run, sources: Vec::new(), offline: false });
    }
    Ok(actions)
}

impl Work<'_> {
    pub async fn cook(&self, recipe: &Recipe, tars: &[Option<Part>]) -> Result<Built> {
        let (mut built, mut walk) = (self.open(&recipe.base).await?, Walk::new(self));
        built.config =
            State::from(built.inherited.as_ref().map_or(built.config, |it| it.config.clone())).config;
        for (step, tar) in recipe.steps.iter().zip(tars) {
            let (title, tar) = (format!("{:.200}", step.title), tar.clone());
            self.build.say(format!("[{title}]"));
            walk.no_cache |= step.no_cache;
            let done = async {
                walk.context = blocking(|| tar.map(Context::read).transpose()).await?;
                for action in plan(step, &mut built.config, walk.context.as_ref())? {
                    built.disk = walk.step(&built.disk, action).await?;
                }
                Ok(())
            };
            match done.await.map_err(about(title)) {
                Err(fault) if step.may_fail && fault.code == Code::BuildFailed => {
                    self.build.say(format!("warning: going on without {}", fault.message));
                }
                done => done?,
            }
        }
        Ok(built)
    }
}
