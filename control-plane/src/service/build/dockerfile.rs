//! Follows a Dockerfile's plan. A step is cached by the disk that it starts from, its action and what it reads.

use super::{
    download::patiently,
    job::{Built, Work, about, refusal},
    step::{Disk, Order},
};
use crate::{
    Result,
    catalog::{Filter, Page},
    now, rfc3339,
    service::{
        audit::Recorded,
        check, sha256,
        templates::{Template, name_of_image},
    },
};
use coppice_images::{
    Context, Digest, MAX_CONTEXT, Part,
    dockerfile::{Action, Dockerfile, Origin, Source, State, Step},
};
use coppice_proto::{Code, Fault, builder, node::SnapshotKey};
use prost::Message;
use std::collections::{BTreeSet, HashMap};

/// What a step reads beside its disk.
#[derive(Default)]
struct Inputs {
    disks: Vec<SnapshotKey>,
    body: Vec<Part>,
    hash: String,
}

pub(super) struct Walk<'a> {
    work: &'a Work<'a>,
    pub context: Option<Context>,
    pub no_cache: bool,
    stages: HashMap<usize, (Built, State)>,
    images: HashMap<String, Built>,
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> coppice_images::Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|panic| Code::Internal.because(panic))?.map_err(refusal)
}

impl Work<'_> {
    pub async fn follow(&self, file: &Dockerfile, context: Option<Part>) -> Result<Built> {
        let context = blocking(|| context.map(Context::read).transpose())
            .await
            .map_err(about("the context, which must be an uncompressed tar"))?;
        for name in file.unused_arguments() {
            self.build.say(format!("no ARG takes the argument {}", check::quoted(name)));
        }
        let mut walk = Walk { context, ..Walk::new(self) };
        let (needed, mut last) = (file.needed(self.request.target.as_deref()).map_err(refusal)?, 0);
        for (number, index) in (1..).zip(needed.clone()) {
            let stage = &file.stages[index];
            self.build.say(format!("[stage {number}/{}] {}", needed.len(), stage.text));
            let (mut built, mut state) =
                walk.find(&stage.base).await.map_err(about(format!("line {}", stage.line)))?;
            if built.config.has_triggers {
                return Err(Code::InvalidDockerfile
                    .because(format!("line {}: the image has ONBUILD, which is not supported", stage.line)));
            }
            let steps = file.plan(index, &mut state).map_err(refusal)?;
            let count = steps.len();
            for (number, Step { line, text, action }) in (1..).zip(steps) {
                self.build.say(format!("[step {number}/{count}] {text}"));
                built.disk = walk.step(&built.disk, action).await.map_err(about(format!("line {line}")))?;
            }
            built.config = state.config.clone();
            walk.stages.insert(index, (built, state));
            last = index;
        }
        Ok(walk.find(&Origin::Stage(last)).await?.0)
    }

    /// A name is a template's if there is one, and otherwise an image's.
    pub async fn open(&self, name: &str) -> Result<Built> {
        let reference = name.parse().map_err(|error| Code::InvalidDockerfile.because(error));
        let is_stale = |template: &Template| {
            self.request.no_cache && reference.as_ref().is_ok_and(|it| name_of_image(it) == template.name)
        };
        if let Some(template) =
            self.caller.service.find_template(&self.build.team, name).await?.filter(|it| !is_stale(it))
        {
            if let Some(row) = &template.row {
                self.build.say(format!(
                    "using the template {}, made at {}",
                    template.name,
                    rfc3339(row.created_at)
                ));
            }
            return self.start_from(template).await;
        }
        let pulled = async { self.pull(&reference?).await }.await;
        pulled.map_err(about(format!(
            "{} is no stage or template, so it was taken for an image",
            check::quoted(name)
        )))
    }

    /// The likeliest reason for a command to fail here and not in Docker.
    async fn with_denials(&self, fault: Fault, since: i64) -> Result<Fault> {
        let (service, page) = (&self.caller.service, Page { after: (since, String::new()), limit: 1000 });
        service.copy_spool(&service.any_node(&self.build.id).await?.0).await?;
        let denied = Filter { sandbox: Some(&self.build.id), verdict: Some("deny"), ..Filter::default() };
        let decisions = service.catalog.list_decisions(&self.build.team, denied, &page).await?;
        let hosts: BTreeSet<_> = decisions.into_iter().map(|it| Recorded::from(it).decision.host).collect();
        if hosts.is_empty() {
            return Ok(fault);
        }
        let (hosts, id) = (Vec::from_iter(hosts).join(", "), &self.build.id);
        Ok(fault.code.because(format!(
            "{}. The gate denied {hosts:.300}: see `coppice audit ls --sandbox {id}`, and give the build --allow HOST or --allow public",
            fault.message
        )))
    }
}

impl<'a> Walk<'a> {
    pub fn new(work: &'a Work<'a>) -> Walk<'a> {
        Walk {
            work,
            context: None,
            no_cache: work.request.no_cache,
            stages: HashMap::new(),
            images: HashMap::new(),
        }
    }

    async fn find(&mut self, origin: &Origin) -> Result<(Built, State)> {
        let name = match origin {
            Origin::Stage(index) => {
                return self
                    .stages
                    .get(index)
                    .cloned()
                    .ok_or_else(|| Code::Internal.because("a stage was not built"));
            }
            Origin::Image(name) => name,
        };
        if !self.images.contains_key(name) {
            let built = self.work.open(name).await?;
            self.images.insert(name.clone(), built);
        }
        Ok((self.images[name].clone(), self.images[name].config.clone().into()))
    }

    /// Returns the source's slot. What the context is to give is added to `wanted`.
    async fn slot(
        &mut self,
        source: &Source,
        paths: &[String],
        inputs: &mut Inputs,
        wanted: &mut Vec<String>,
    ) -> Result<u32> {
        let Source::Disk(origin) = source else {
            wanted.extend_from_slice(paths);
            return Ok(0);
        };
        inputs.disks.push(self.find(origin).await?.0.disk.key);
        Ok(inputs.disks.len() as u32)
    }

    async fn download(&self, url: &str, checksum: Option<Digest>) -> Result<Part> {
        let (work, url) = (
            self.work,
            &url.parse().map_err(|error| Code::InvalidDockerfile.because(format!("its URL: {error}")))?,
        );
        let (found, part) = patiently(|| async move {
            work.save(work.get(url, "*/*", None).await?, MAX_CONTEXT, "the file").await
        })
        .await?;
        match checksum.filter(|wanted| *wanted != found) {
            Some(wanted) => {
                Err(Code::BuildFailed.because(format!("the download has the digest {found}, not {wanted}")))
            }
            None => Ok(part),
        }
    }

    async fn gather(&mut self, action: Action) -> Result<(builder::step::Action, Inputs)> {
        let (mut inputs, mut wanted, mut own) = (Inputs::default(), Vec::new(), None);
        let action = match action {
            Action::MakeDirectory(request) => builder::step::Action::MakeDirectory(request),
            Action::Run { mut run, sources, .. } => {
                for (mount, source) in run.mounts.iter_mut().zip(sources) {
                    let Some(source) = source else { continue };
                    mount.source = Some(
                        self.slot(&source, std::slice::from_ref(&mount.path), &mut inputs, &mut wanted)
                            .await?,
                    );
                }
                builder::step::Action::Run(run)
            }
            Action::Copy(mut copy, source) => {
                copy.source = self.slot(&source, &copy.paths, &mut inputs, &mut wanted).await?;
                let name = copy.paths.concat();
                own = match source {
                    Source::Text(text) => Some(
                        blocking(move || {
                            Context::of_one_file(&name, 0o644, text.len() as u64, text.as_bytes())
                        })
                        .await?,
                    ),
                    Source::Url(url, checksum) => {
                        let part = self.download(&url, checksum).await?;
                        Some(blocking(move || Context::of_one_file(&name, 0o600, part.size(), part)).await?)
                    }
                    _ => None,
                };
                builder::step::Action::Copy(copy)
            }
        };
        if let Some(context) = own.as_ref().or(self.context.as_ref()).filter(|_| !wanted.is_empty()) {
            let missing = |path| {
                Code::BuildFailed.because(format!(
                    "the context has no {}, or .dockerignore leaves it out",
                    check::quoted(path)
                ))
            };
            let selection = tokio::task::block_in_place(|| context.select(&wanted)).map_err(missing)?;
            (inputs.body, inputs.hash) = (selection.parts, selection.hash);
        }
        Ok((action, inputs))
    }

    pub async fn step(&mut self, from: &Disk, action: Action) -> Result<Disk> {
        let (work, is_online) = (self.work, matches!(action, Action::Run { offline: false, .. }));
        let (mut action, Inputs { disks, body, hash }) = self.gather(action).await?;
        let mut described = format!(
            "{:?}",
            (&from.key.id, disks.iter().map(|it| &it.id).collect::<Vec<_>>(), hash, is_online)
        )
        .into_bytes();
        described.extend(builder::Step { action: Some(action.clone()), limit_bytes: 0 }.encode_to_vec());
        let digest = sha256(&described);

        let _alone = work.lock(&digest).await?;
        let disk = match if self.no_cache { None } else { work.cached(&digest).await? } {
            Some(disk) => {
                work.build.say("cached");
                work.count_cached(1);
                disk
            }
            None => {
                // These are left out of the digest, so that a wider grant or a larger disk reruns nothing.
                if let builder::step::Action::Run(run) = &mut action {
                    run.env = work.placeholders.clone().into_iter().chain(run.env.clone()).collect();
                    (run.disk_bytes, run.trust_gate) = (work.disk_for(from), work.is_inspected);
                }
                let (order, since) = (
                    Order {
                        digest: &digest,
                        from,
                        sources: disks,
                        action,
                        body,
                        is_online,
                        blame: Code::BuildFailed,
                    },
                    now(),
                );
                match work.make(order).await {
                    Err(fault) if fault.code == Code::BuildFailed && is_online => {
                        return Err(work.with_denials(fault, since).await?);
                    }
                    made => made?,
                }
            }
        };
        work.caller.service.catalog.keep_steps(&work.build.team, &[digest]).await.map(|()| disk)
    }
}
