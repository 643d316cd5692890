//! Templates: finding one by any of its names, and moving and removing those.

use super::{Caller, Service, check, json::from_json, paging, sandboxes::DEFAULT_SHAPE};
use crate::service::access::Role;
use crate::{
    Result,
    catalog::{NameRow, TemplateRow},
    now, rfc3339,
};
use coppice_images::{
    Config, Reference, reference,
    stock::{SCRATCH, STOCK, Stock},
};
use coppice_proto::{
    Code, PUBLIC_SCOPE, api,
    node::{self, Shape, SnapshotKey, Spec, Warmup},
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub(super) const DEFAULT_TEMPLATE: &str = "base";

/// What runs before a template's snapshot is taken.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Start {
    pub command: Vec<String>,
    pub ready: Vec<String>,
    pub ready_port: Option<u32>,
    pub timeout_seconds: u64,
    /// As JSON.
    pub grant: String,
    pub placeholders: BTreeMap<String, String>,
}

/// A template but for its disk, as the catalog holds it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    pub config: Config,
    pub cpus: u32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// The size of its filesystem, and how much of that is in use.
    pub least_disk_bytes: u64,
    pub used_bytes: u64,
    pub start: Option<Start>,
}

pub(super) struct Template {
    /// The name or id that it was found by.
    pub name: String,
    pub settings: Settings,
    /// A stock one has none.
    pub row: Option<TemplateRow>,
}

/// One name of a template, taken apart.
pub struct Tag {
    pub name: String,
    pub tag: String,
    /// The version's id.
    pub template: String,
    pub given_at: String,
}

impl From<&Stock> for Template {
    fn from(stock: &Stock) -> Template {
        let [command, ready] =
            [stock.start, stock.ready].map(|argv| argv.iter().map(ToString::to_string).collect());
        let settings = Settings {
            config: stock.config(),
            cpus: DEFAULT_SHAPE.cpus,
            memory_bytes: stock.memory_bytes,
            disk_bytes: DEFAULT_SHAPE.disk_bytes,
            least_disk_bytes: stock.disk_bytes,
            used_bytes: stock.disk_bytes,
            start: (!stock.start.is_empty()).then(|| Start {
                command,
                ready,
                timeout_seconds: stock.ready_seconds,
                ..Start::default()
            }),
        };
        Template { name: stock.name.into(), settings, row: None }
    }
}

impl From<TemplateRow> for Template {
    fn from(row: TemplateRow) -> Template {
        Template { name: row.id.clone(), settings: from_json(&row.settings), row: Some(row) }
    }
}

impl Template {
    pub fn id(&self) -> &str {
        self.row.as_ref().map_or(&self.name, |row| &row.id)
    }

    /// What is not given is the template's own.
    pub fn shape(
        &self,
        cpus: Option<u32>,
        memory_bytes: Option<u64>,
        disk_bytes: Option<u64>,
    ) -> Result<Shape> {
        let own = &self.settings;
        let shape = Shape {
            cpus: cpus.unwrap_or(own.cpus),
            memory_bytes: memory_bytes.unwrap_or(own.memory_bytes),
            disk_bytes: disk_bytes.unwrap_or(own.disk_bytes),
        };
        check::shape(shape, own.least_disk_bytes)
    }
}

/// The form that the catalog holds, which has no `:latest`.
pub(super) fn plain_name(text: &str) -> Option<&str> {
    let (name, tag) = text.split_once("@sha256:").unwrap_or_else(|| reference::split_tag(text));
    let is_name = (1..=512).contains(&name.len())
        && name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:[]".contains(&byte))
        && !name.rsplit('/').next().unwrap_or_default().contains(':');
    (is_name && reference::is_tag(tag)).then_some(if tag == "latest" { name } else { text })
}

/// The name that an image's template gets.
pub(super) fn name_of_image(image: &Reference) -> String {
    let full = image.to_string();
    plain_name(&full).unwrap_or(&full).into()
}

pub(super) fn check_new_name(text: &str) -> Result<String> {
    match plain_name(text) {
        None => Err(check::invalid(format!(
            "a template's name is NAME or NAME:TAG, of letters, digits, dots, dashes, underscores and slashes, unlike {}",
            check::quoted(text)
        ))),
        Some(name) if Stock::named(name).is_some() => {
            Err(Code::NameTaken.because(format!("{name} is a stock template; choose another name or a tag")))
        }
        Some(name) if check::is_id(name) => {
            Err(check::invalid(format!("the name {name} could be mistaken for an id")))
        }
        Some(name) => Ok(name.into()),
    }
}

fn not_found(name: &str) -> coppice_proto::Fault {
    Code::TemplateNotFound.because(format!(
        "no template {}; `coppice template ls` lists them, and `template builds` any that failed",
        check::quoted(name)
    ))
}

impl Service {
    /// The name may also be an image's, in any of its spellings.
    pub(super) async fn find_template(&self, team: &str, name: &str) -> Result<Option<Template>> {
        if let Some(stock) = plain_name(name).and_then(Stock::named) {
            return Ok(Some(stock.into()));
        }
        for name in plain_name(name)
            .map(String::from)
            .into_iter()
            .chain(name.parse().ok().as_ref().map(name_of_image))
        {
            if let Some(row) = self.catalog.find_template(team, &name).await? {
                return Ok(Some(Template { name, ..row.into() }));
            }
        }
        Ok(None)
    }

    /// As the node takes it. A stock one is made now if it has not been.
    pub(super) async fn locate(&self, template: &Template) -> Result<node::Template> {
        let Some(row) = &template.row else {
            return self.stock_template(&template.name).await;
        };
        let Settings { config, start, .. } = template.settings.clone();
        let warmup =
            start.map(|Start { command, ready, ready_port, timeout_seconds, grant, placeholders }| {
                let (id, team, user) = (row.id.clone(), row.team.clone(), config.user().into());
                let env = placeholders.into_iter().chain(config.env).collect();
                let spec =
                    Some(Spec { id, team, env, user, workdir: config.workdir, grant, ..Spec::default() });
                Warmup { spec, start: command, ready, ready_port, timeout_seconds }
            });
        let scope = if row.disk_scope == PUBLIC_SCOPE && warmup.is_none() { PUBLIC_SCOPE } else { &row.team };
        let disk = Some(SnapshotKey { scope: row.disk_scope.clone(), id: row.disk.clone() });
        Ok(node::Template { id: row.id.clone(), scope: scope.into(), disk, warmup })
    }
}

impl Caller {
    pub(super) async fn template(&self, name: &str) -> Result<Template> {
        if let Some(template) = self.service.find_template(&self.team, name).await? {
            return Ok(template);
        }
        Err(match self.build_of_name(name).await? {
            Some(id) => {
                Code::TemplateNotFound.because(format!("template {name} is still being made, by build {id}"))
            }
            None => not_found(name),
        })
    }

    /// For a create or a hint. A name that has no version yet waits for its build, and an image starts one.
    pub(super) async fn await_template(&self, name: Option<&str>, image: Option<&str>) -> Result<Template> {
        let name = match (name, image) {
            (Some(_), Some(_)) => return Err(check::invalid("give a template or an image, not both")),
            (_, Some(image)) => &name_of_image(&image.parse().map_err(check::invalid)?),
            (name, None) => name.unwrap_or(DEFAULT_TEMPLATE),
        };
        if let Some(template) = self.service.find_template(&self.team, name).await? {
            return Ok(template);
        }
        let building = self.build_of_name(name).await?;
        // Again, since a build may have ended in between.
        if let Some(template) = self.service.find_template(&self.team, name).await? {
            return Ok(template);
        }
        let build = match (building, image) {
            (Some(build), _) => build,
            (None, Some(image)) => {
                let request = api::CreateBuildRequest { image: Some(image.into()), ..Default::default() };
                self.begin_build(request).await?.id.clone()
            }
            (None, None) => return Err(not_found(name)),
        };
        self.await_build(&build).await?;
        self.template(name).await
    }

    async fn describe_template(&self, template: Template) -> Result<api::Template> {
        let names = match &template.row {
            Some(row) => self.service.catalog.names_of_template(&row.id).await?,
            None => vec![template.name.clone()],
        };
        let (id, Template { settings, row, .. }) = (template.id().into(), template);
        let (config, start) = (settings.config, settings.start.unwrap_or_default());
        Ok(api::Template {
            id,
            names,
            stock: row.is_none(),
            cpus: settings.cpus,
            memory_bytes: settings.memory_bytes,
            disk_bytes: settings.disk_bytes,
            least_disk_bytes: settings.least_disk_bytes,
            user: config.user().into(),
            env: config.env,
            workdir: Some(config.workdir).filter(|it| !it.is_empty()),
            entrypoint: config.entrypoint,
            cmd: config.cmd,
            start: start.command,
            ready: start.ready,
            ready_port: start.ready_port,
            created_at: row.map(|row| rfc3339(row.created_at)),
        })
    }

    pub async fn get_template(self, request: api::TemplateRef) -> Result<api::Template> {
        self.describe_template(self.template(&request.template).await?).await
    }

    pub async fn list_templates(self, request: api::ListTemplatesRequest) -> Result<api::TemplateList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_templates(&self.team, &page).await?;
        let (next_page_token, mut templates) =
            (paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id)), Vec::new());
        let stock: Vec<_> = STOCK
            .into_iter()
            .filter(|it| page.after.0 == 0 && it.name != SCRATCH.name)
            .map(Template::from)
            .collect();
        for template in stock.into_iter().chain(rows.into_iter().map(Template::from)) {
            templates.push(self.describe_template(template).await?);
        }
        Ok(api::TemplateList { templates, next_page_token })
    }

    /// Those of one name or of all, oldest first. Stock templates have only `latest`.
    pub(crate) async fn tags(&self, of: Option<&str>) -> Result<Vec<Tag>> {
        if of.is_some_and(|name| plain_name(name).is_none()) {
            return Ok(Vec::new());
        }
        let stock = STOCK.into_iter().map(|it| it.name).filter(|it| *it != SCRATCH.name);
        let stock = stock.map(|name| NameRow { name: name.into(), template: name.into(), asked_at: 0 });
        let rows = stock.chain(self.service.catalog.template_names(&self.team, of).await?);
        let tags = rows.filter(|row| !row.name.contains('@')).map(|row| {
            let (name, tag) = reference::split_tag(&row.name);
            Tag {
                name: name.into(),
                tag: tag.into(),
                template: row.template,
                given_at: rfc3339(row.asked_at),
            }
        });
        Ok(tags.filter(|tag| of.is_none_or(|name| tag.name == name)).collect())
    }

    /// Whether a create would find the name, or wait for its build.
    pub(crate) async fn knows_template(&self, name: &str) -> Result<bool> {
        Ok(self.build_of_name(name).await?.is_some()
            || self.service.find_template(&self.team, name).await?.is_some())
    }

    async fn own_template(&self, name: &str) -> Result<Template> {
        let template = self.template(name).await?;
        if template.row.is_none() {
            return Err(check::invalid(format!(
                "{0} is a stock template; build one of your own with `FROM {0}`",
                template.name
            )));
        }
        Ok(template)
    }

    pub async fn name_template(self, request: api::NameTemplateRequest) -> Result<api::Template> {
        self.need(Role::Member)?;
        let template = self.own_template(&request.template).await?;
        self.service
            .catalog
            .name_template(&self.team, template.id(), &[(check_new_name(&request.name)?, now())])
            .await?;
        self.service.send_pools().await?;
        self.describe_template(template).await
    }

    pub async fn delete_template(self, request: api::TemplateRef) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let template = self.own_template(&request.template).await?;
        let names = self.service.catalog.names_of_template(&template.name).await?;
        if names.len() > 1 {
            return Err(check::invalid(format!(
                "{} has several names; remove each that is to go: {:.1000}",
                template.name,
                names.join(" ")
            )));
        }
        self.service.catalog.remove_template_names(&self.team, &template.name).await?;
        self.service.send_pools().await.map(|()| api::Empty {})
    }
}
