//! One build, from its checked request to its named template.

use super::{recipe, running::Running, step::Disk};
use crate::{
    Result,
    catalog::TemplateRow,
    now,
    service::{
        Caller, DEFAULT_SHAPE, check,
        json::to_json,
        sha256,
        templates::{Settings, Start, Template, plain_name},
    },
};
use coppice_images::{Config, Digest, Error, Part, Reference, dockerfile::Dockerfile, stock::SCRATCH};
use coppice_policy::Grant;
use coppice_proto::{Code, Fault, api, node::Shape};
use futures_util::FutureExt;
use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

const DEFAULT_TIMEOUT_SECONDS: u64 = 2 * 3600;
const DEFAULT_READY_SECONDS: u64 = 120;

type Blob = (Digest, Part);

enum Input {
    Image(Reference),
    Layers(Option<Part>, Vec<Blob>),
    /// With its context.
    Dockerfile(Dockerfile, Option<Part>),
    /// With the tar of each step that copies.
    Recipe(api::Recipe, Vec<Option<Part>>),
}

pub(super) struct Job {
    caller: Caller,
    request: api::CreateBuildRequest,
    input: Input,
    pub grant: Grant,
    /// Whether it ends by booting the template.
    boots: bool,
    /// Earlier builds of the templates that it starts from.
    after: Vec<String>,
}

/// A job that is running.
pub(super) struct Work<'a> {
    pub caller: &'a Caller,
    pub request: &'a api::CreateBuildRequest,
    pub grant: &'a Grant,
    pub placeholders: BTreeMap<String, String>,
    /// Its gate may open TLS.
    pub is_inspected: bool,
    pub build: &'a Running,
}

/// What a stage starts from or ends with.
#[derive(Clone)]
pub(super) struct Built {
    pub disk: Disk,
    pub config: Config,
    /// Those of the template that it comes from, if it does.
    pub inherited: Option<Settings>,
}

/// The failure of reading an image or a Dockerfile.
pub(super) fn refusal(error: Error) -> Fault {
    match error {
        Error::Line(..) => Code::InvalidDockerfile.because(error),
        Error::Io(_) => Code::StoreFailed.because(error),
        _ => Code::InvalidImage.because(error),
    }
}

/// Says what a fault is about.
pub(super) fn about(what: impl std::fmt::Display) -> impl FnOnce(Fault) -> Fault {
    move |fault| fault.code.because(format!("{what}: {}", fault.message))
}

pub fn check_settings(request: &api::CreateBuildRequest) -> Result<()> {
    let shape = Shape {
        cpus: request.cpus.unwrap_or(DEFAULT_SHAPE.cpus),
        memory_bytes: request.memory_bytes.unwrap_or(DEFAULT_SHAPE.memory_bytes),
        disk_bytes: request.disk_bytes.unwrap_or(DEFAULT_SHAPE.disk_bytes),
    };
    check::shape(shape, SCRATCH.disk_bytes).and(check::env(&request.args))?;
    [&request.start, &request.ready]
        .into_iter()
        .filter(|argv| !argv.is_empty())
        .try_for_each(|argv| check::argv(argv))?;
    check::within("ready_port", request.ready_port.unwrap_or(1), 1..=65_535)?;
    check::within("ready_timeout_seconds", request.ready_timeout_seconds.unwrap_or(1), 1..=3600)?;
    check::within("timeout_seconds", request.timeout_seconds.unwrap_or(1), 1..=86_400)?;
    check::within("free_disk_bytes", request.free_disk_bytes.unwrap_or(0), 0..=512 << 30)?;
    if request.start_entrypoint && !request.start.is_empty() {
        return Err(check::invalid("give `start` or `start_entrypoint`, not both"));
    }
    Ok(())
}

fn check_input(caller: &Caller, request: &api::CreateBuildRequest) -> Result<Input> {
    let open = |digest: &Option<String>| {
        digest.as_deref().map(|it| caller.open_blob(it).map(|blob| blob.1)).transpose()
    };
    let api::CreateBuildRequest {
        image, dockerfile, context, args, target, layers, config, no_cache, ..
    } = request;
    let skips_no_cache = *no_cache && request.recipe.is_none();
    if dockerfile.is_none() && (context.is_some() || !args.is_empty() || target.is_some() || skips_no_cache) {
        return Err(check::invalid("context, args, target and no_cache go with a dockerfile"));
    }
    match (image, dockerfile, !layers.is_empty() || config.is_some(), &request.recipe) {
        (None, None, false, Some(steps)) => Ok(Input::Recipe(steps.clone(), recipe::check(caller, steps)?)),
        (Some(image), None, false, None) => Ok(Input::Image(image.parse().map_err(check::invalid)?)),
        (None, None, true, None) => {
            check::within("the number of layers", layers.len(), 0..=coppice_images::oci::MAX_LAYERS)?;
            Ok(Input::Layers(
                open(config)?,
                layers.iter().map(|it| caller.open_blob(it)).collect::<Result<_>>()?,
            ))
        }
        (None, Some(text), false, None) => {
            let file = Dockerfile::parse(text, args).map_err(refusal)?;
            let reads = file
                .reads_context(target.as_deref())
                .map_err(|error| Code::InvalidDockerfile.because(error))?;
            if reads && context.is_none() {
                return Err(check::invalid("the Dockerfile copies from its context, and there is none"));
            }
            Ok(Input::Dockerfile(file, open(context)?))
        }
        _ => Err(check::invalid("give one of image, dockerfile, layers and recipe")),
    }
}

impl Job {
    pub async fn check(caller: Caller, request: api::CreateBuildRequest, boots: bool) -> Result<Job> {
        check_settings(&request)?;
        let (input, grant) = (
            check_input(&caller, &request)?,
            caller.issue_grant(request.grant.clone().unwrap_or_default()).await?,
        );
        if grant.needs_ledger() {
            return Err(Code::InvalidGrant.because("a build's grant cannot have a budget, an approval or marks, nor get them from its key's ceiling"));
        }
        Ok(Job { caller, request, input, grant, boots, after: Vec::new() })
    }

    /// Returns the id of each template that it starts from, or of the build that is making that.
    pub async fn find_bases(&mut self, own_names: &[String]) -> Result<Vec<String>> {
        let bases = match &self.input {
            Input::Dockerfile(file, _) => {
                Vec::from_iter(file.images(self.request.target.as_deref()).map_err(refusal)?)
            }
            Input::Recipe(recipe, _) => vec![recipe.base.clone()],
            _ => Vec::new(),
        };
        let (Caller { service, team, .. }, mut ids) = (&self.caller, Vec::new());
        for name in bases {
            let other = plain_name(&name).filter(|name| own_names.iter().all(|own| own != name));
            match self.caller.build_of_name(other.unwrap_or_default()).await? {
                Some(build) => {
                    ids.push(build.clone());
                    self.after.push(build);
                }
                None => ids.extend(service.find_template(team, &name).await?.map(|it| it.id().to_owned())),
            }
        }
        Ok(ids)
    }

    pub fn image(&self) -> Option<&Reference> {
        if let Input::Image(reference) = &self.input { Some(reference) } else { None }
    }

    pub async fn run(self, build: Arc<Running>) {
        let (service, seconds) =
            (&self.caller.service, self.request.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS));
        let made = async {
            service.record_build(&build).await?;
            for earlier in &self.after {
                build.say(format!("waiting for build {earlier}, which it starts from"));
                self.caller.await_build(earlier).await?;
            }
            if build.turns.available_permits() == 0 {
                build.say("waiting for this team's other builds");
            }
            let _turn = build.turns.acquire().await;
            // Whatever happens, those who wait for the build must hear its end.
            let made = tokio::time::timeout(
                Duration::from_secs(seconds),
                AssertUnwindSafe(self.make(&build)).catch_unwind(),
            )
            .await;
            let made = made.map_err(|_| {
                Code::BuildFailed.because(format!("it took over {seconds} s; give it a longer timeout"))
            })?;
            made.map_err(|_| Code::Internal.because("the build panicked"))?
        };
        let mut result = build.cancelled.run_until_cancelled(made.boxed()).await.unwrap_or_else(|| {
            Err(Code::BuildCancelled.because(if service.builds.stopping.is_cancelled() {
                "the server is stopping"
            } else {
                "it was cancelled"
            }))
        });
        let mut names = Vec::new();
        build.live.send_modify(|live| (live.is_sealed, names) = (true, live.names.clone()));
        if let Ok(id) = &result {
            let named = service.catalog.name_template(&build.team, id, &names).await;
            result = named.and(result);
            if let Err(fault) = service.send_pools().await {
                tracing::warn!("cannot move pools to the new template: {fault}");
            }
        }
        if let (Err(Fault { code: Code::InvalidImage | Code::TooLarge, .. }), Input::Layers(_, layers)) =
            (&result, &self.input)
        {
            let config = self.request.config.iter().flat_map(|it| it.parse());
            layers
                .iter()
                .map(|it| it.0.clone())
                .chain(config)
                .for_each(|digest| self.caller.remove_blob(&digest));
        }
        let result = result
            .map_err(|fault| fault.code.because(fault.message.replace('\0', "")))
            .map_err(about(format!("build {}", build.id)));
        build.end_line();
        build.live.send_modify(|live| live.ended = Some((now(), result)));
        let recorded = service.insist(|| service.record_build(&build)).await;
        if let Err(fault) = recorded.and(service.catalog.end_errands(&build.id).await) {
            tracing::error!("cannot record build {}: {fault}", build.id);
        }
        service.builds.remove(&build.id);
    }

    /// Returns the template's id.
    async fn make(&self, build: &Running) -> Result<String> {
        let Job { caller, request, grant, .. } = self;
        let has_policy = !caller.service.current_policy(&caller.team).await?.is_empty();
        let is_inspected = grant.may_inspect() || (has_policy && !grant.allow.is_empty());
        let work = Work {
            caller,
            request,
            grant,
            is_inspected,
            placeholders: caller.placeholders_of(grant).await?,
            build,
        };
        let built = match &self.input {
            Input::Image(reference) => work.pull(reference).await?,
            Input::Layers(config, layers) => work.load(config.as_ref(), layers).await?,
            Input::Dockerfile(file, context) => work.follow(file, context.clone()).await?,
            Input::Recipe(recipe, tars) => work.cook(recipe, tars).await?,
        };
        let (disk, settings) = (built.disk.key.clone(), to_json(&work.settings(built)?));
        let id = format!("tp{}", &sha256(to_json(&[&build.team, &disk.id, &settings]).as_bytes())[..16]);
        let row = TemplateRow {
            id: id.clone(),
            team: build.team.clone(),
            created_at: now(),
            disk_scope: disk.scope,
            disk: disk.id,
            settings,
        };
        caller.service.catalog.put_template(&row).await?;
        if self.boots {
            let template = Template::from(row);
            build.say(if template.settings.start.is_some() {
                "booting it, and waiting until it is ready"
            } else {
                "booting it"
            });
            let shaped =
                caller.service.shaped(&build.team, &template, template.shape(None, None, None)?).await?;
            caller.service.prepare(shaped, &build.id).await?;
        }
        Ok(id)
    }
}

impl Work<'_> {
    fn settings(&self, Built { disk, config, inherited }: Built) -> Result<Settings> {
        check::env(&config.env)
            .and(check::path("USER", &config.user))
            .and(check::path("WORKDIR", &config.workdir))
            .map_err(|fault| Code::InvalidImage.because(fault.message))?;
        let (request, inherited) = (self.request, inherited.as_ref());
        let mut start = inherited.and_then(|it| it.start.clone()).unwrap_or_default();
        let command = if request.start_entrypoint {
            [&config.entrypoint[..], &config.cmd].concat()
        } else {
            request.start.clone()
        };
        if request.start_entrypoint && command.is_empty() {
            return Err(Code::StartFailed.because("the image has no ENTRYPOINT or CMD to start"));
        }
        if !command.is_empty() {
            check::argv(&command)?;
            start = Start { command, ..Start::default() };
        }
        if !request.ready.is_empty() || request.ready_port.is_some() {
            (start.ready, start.ready_port) = (request.ready.clone(), request.ready_port);
        }
        start.timeout_seconds =
            request.ready_timeout_seconds.unwrap_or(start.timeout_seconds.max(DEFAULT_READY_SECONDS));
        (start.grant, start.placeholders) = (self.build.grant.clone(), self.placeholders.clone());
        let start = Some(start)
            .filter(|it| !it.command.is_empty() || !it.ready.is_empty() || it.ready_port.is_some());
        if start.is_some() && self.grant.expires_at().is_some() {
            return Err(Code::InvalidGrant.because(
                "a start command runs again for each new shape, so its grant cannot have `expires`",
            ));
        }
        if request.disk_bytes.is_some_and(|asked| asked < disk.bytes) {
            self.build.say(format!(
                "its disk is {} MiB, the size of the filesystem that it was built on",
                disk.bytes >> 20
            ));
        }
        Ok(Settings {
            cpus: request.cpus.or(inherited.map(|it| it.cpus)).unwrap_or(DEFAULT_SHAPE.cpus),
            memory_bytes: request
                .memory_bytes
                .or(inherited.map(|it| it.memory_bytes))
                .unwrap_or(DEFAULT_SHAPE.memory_bytes),
            disk_bytes: self.disk_for(&disk),
            least_disk_bytes: disk.bytes,
            used_bytes: disk.used,
            start,
            config,
        })
    }

    /// A template, as something to build on.
    pub async fn start_from(&self, template: Template) -> Result<Built> {
        let (service, Settings { mut config, least_disk_bytes, used_bytes, .. }) =
            (&self.caller.service, template.settings.clone());
        // A stock template's commands start at its user's home.
        if config.workdir.is_empty() && config.user() != "root" {
            config.workdir = format!("/home/{}", config.user);
        }
        let key = service.locate(&template).await?.disk.unwrap_or_default();
        service.catalog.use_disk(&key.id).await?;
        Ok(Built {
            disk: Disk { key, bytes: least_disk_bytes, used: used_bytes },
            config,
            inherited: Some(template.settings),
        })
    }
}
