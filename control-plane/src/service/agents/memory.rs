//! An agent's memory. What is kept has the labels that the agent had, and reading it brings them back.

use super::{clip, dialects, digest, manifest::Class, turn::Run};
use crate::{
    Result,
    catalog::{JournalRow, MemoryRow},
    now, rfc3339,
    service::{
        Caller, Service, check,
        govern::united,
        json::{from_json, to_json},
    },
    words,
};
use coppice_gate::audit::cut;
use coppice_proto::{
    Code,
    agent::{CallModel, Content, Note, Outcome},
    api,
};

/// Of each message of a context that is kept.
const EXCERPT: usize = 4 << 10;
/// What a row counts as, beside its text.
const ROW_BYTES: usize = 128;
const MAX_LISTED: i64 = 1000;
const MAX_VERSIONS: i64 = 20;
/// Of the contexts that are kept, as so many times the limit of one.
const KEPT_CONTEXTS: usize = 64;

fn context(row: &MemoryRow) -> String {
    format!("memory {} {} {} {}", row.agent, row.class, row.name, row.version)
}

impl Service {
    fn text_of(&self, row: &MemoryRow) -> Result<String> {
        self.vault.open_message(&context(row), &row.text)
    }

    /// Version 0 is the latest.
    async fn memory(&self, agent: &str, class: Class, name: &str, version: u64) -> Result<Option<MemoryRow>> {
        if name.len() > 64 || !name.bytes().all(|it| it.is_ascii_graphic()) {
            return Ok(None);
        }
        let upto = i64::try_from(version).ok().filter(|it| *it > 0).unwrap_or(i64::MAX);
        let found = self.catalog.memories(agent, class.name(), name, upto, 1).await?.pop();
        Ok(found.filter(|it| version == 0 || it.version as u64 == version))
    }
}

impl Run {
    async fn keep(
        &self,
        class: Class,
        name: &str,
        version: i64,
        source: String,
        text: &String,
    ) -> Result<()> {
        let (service, expires_at) = (&self.service, self.terms.expiry(class));
        let mut row = MemoryRow {
            agent: self.agent.id.clone(),
            class: class.name().into(),
            name: name.into(),
            version,
            created_at: now(),
            expires_at: (class != Class::Notes || text.is_empty()).then_some(expires_at),
            size: (text.len() + ROW_BYTES) as i64,
            digest: digest(text),
            source,
            labels: service.holder(&self.agent.id).await?.standing.history,
            text: String::new(),
        };
        row.text = service.vault.seal_message(&context(&row), text)?;
        let most = self.terms.limit(class) * if class == Class::Context { KEPT_CONTEXTS } else { 1 };
        service.catalog.put_memory(&row, expires_at, most as i64).await
    }

    async fn read(&self, rows: Vec<MemoryRow>) -> Result<Vec<Note>> {
        let labels = rows.iter().fold(String::new(), |all, it| united(&all, &it.labels));
        if !labels.is_empty() {
            self.service.mark(&self.agent.id, &labels).await?;
        }
        let note = |row: MemoryRow| {
            Ok(Note { text: self.service.text_of(&row)?, version: row.version as u64, name: row.name })
        };
        rows.into_iter().map(note).collect()
    }

    pub async fn notes(&self) -> Result<Vec<Note>> {
        self.read(self.service.catalog.current_notes(&self.agent.id).await?).await
    }

    pub async fn recall(&self, class: Class, name: &str, version: u64) -> Result<Outcome> {
        let row = self.service.memory(&self.agent.id, class, name, version).await?;
        let row = row.ok_or_else(|| {
            Code::FileNotFound.because(format!(
                "nothing is kept as {} in {}",
                check::quoted(name),
                class.name()
            ))
        })?;
        Ok(Outcome { note: self.read(vec![row]).await?.pop(), ..Outcome::default() })
    }

    pub async fn write_note(&self, Note { name, text, .. }: Note) -> Result<Outcome> {
        check::name(Some(&name))?;
        let (service, agent, limit) = (&self.service, &self.agent.id, self.terms.limit(Class::Notes));
        let latest = service.memory(agent, Class::Notes, &name, 0).await?;
        let mut version = latest.as_ref().map_or(0, |it| it.version);
        if latest.is_none_or(|it| it.digest != digest(&text)) {
            let others = service.catalog.size_of_other_notes(agent, &name).await?;
            if !text.is_empty() && others as usize + text.len() + ROW_BYTES > limit {
                let limit = coppice_proto::size::show(limit as u64);
                return Err(Code::TooLarge.because(format!(
                    "the notes would take more than memory.notes.limit, which is {limit}"
                )));
            }
            version += 1;
            self.keep(Class::Notes, &name, version, format!("turn {}", self.turn.id), &text).await?;
        }
        Ok(Outcome { note: Some(Note { name, version: version as u64, text }), ..Outcome::default() })
    }

    /// It waits out an outage, since the result could not be had again.
    pub async fn keep_retrieved(
        &self,
        step: &JournalRow,
        tool: &str,
        text: String,
        is_error: bool,
    ) -> Result<Outcome> {
        let (digest, source) = (
            digest(&text),
            cut(&format!("{tool}, decision {}", step.decision.as_deref().unwrap_or("unknown"))),
        );
        self.service.insist(|| self.keep(Class::Retrieved, &digest, 1, source.clone(), &text)).await?;
        Ok(Outcome { content: Some(Content { text, is_error, digest }), ..Outcome::default() })
    }

    /// Returns the digest that recalls it.
    pub async fn keep_payload(&self, text: &String) -> Result<String> {
        let digest = digest(text);
        self.keep(Class::Retrieved, &digest, 1, format!("the trigger of turn {}", self.turn.id), text)
            .await
            .map(|()| digest)
    }

    /// A part's source is its own digest's, or else that of the digest which the agent gives for it.
    pub async fn keep_context(&self, name: &str, call: &CallModel) -> Result<()> {
        let retrieved =
            self.service.catalog.list_memory(&self.agent.id, Class::Retrieved.name(), MAX_LISTED).await?;
        let find = |digest: &String| retrieved.iter().find(|it| it.name == *digest);
        let parts = call.messages.iter().map(|it| {
            let text = String::from_iter(
                [it.text.clone()]
                    .into_iter()
                    .chain(it.calls.iter().map(|call| format!("\n{} {}", call.name, call.arguments))),
            );
            let digest = digest(&text);
            let found = find(&digest)
                .map(|row| ("", row))
                .or_else(|| Some(("said to be from ", find(it.source.as_ref()?)?)));
            api::ContextPart {
                role: dialects::name_of(it.role()).into(),
                size_bytes: text.len() as u64,
                source: found.map(|(how, row)| format!("{how}{}", row.source)),
                labels: found.map(|it| words(&it.1.labels)).unwrap_or_default(),
                text: Some(clip(text, EXCERPT)),
                digest,
            }
        });
        self.keep(Class::Context, name, 1, format!("turn {}", self.turn.id), &to_json(&Vec::from_iter(parts)))
            .await
    }
}

impl Caller {
    pub(in crate::service) async fn explain_context(
        &self,
        agent: &str,
        digest: &str,
    ) -> Result<Vec<api::ContextPart>> {
        let Some(row) = self.service.memory(agent, Class::Context, digest, 0).await? else {
            return Ok(Vec::new());
        };
        let (parts, may_read): (Vec<api::ContextPart>, _) =
            (from_json(&self.service.text_of(&row)?), self.may_act_for(agent).await?);
        Ok(parts
            .into_iter()
            .map(|it| api::ContextPart { text: it.text.filter(|_| may_read), ..it })
            .collect())
    }

    pub async fn list_memory(self, request: api::MemoryRef) -> Result<api::MemoryList> {
        let (agent, catalog) = (self.own_agent(&request.agent).await?.id, &self.service.catalog);
        let rows = match (Class::named(&request.class)?, &request.name) {
            (Class::Records, _) => {
                return Err(check::invalid("the records are its turns; `coppice agent logs` shows them"));
            }
            (class, Some(name)) => {
                catalog.memories(&agent, class.name(), &cut(name), i64::MAX, MAX_VERSIONS).await?
            }
            (class, None) => catalog.list_memory(&agent, class.name(), MAX_LISTED).await?,
        };
        let item = |row: MemoryRow| {
            Ok(api::Memory {
                text: request.name.as_ref().map(|_| self.service.text_of(&row)).transpose()?,
                version: row.version as u64,
                created_at: rfc3339(row.created_at),
                expires_at: row.expires_at.map(rfc3339),
                size_bytes: row.size as u64 - ROW_BYTES as u64,
                labels: words(&row.labels),
                name: row.name,
                digest: row.digest,
                source: row.source,
            })
        };
        Ok(api::MemoryList { items: rows.into_iter().map(item).collect::<Result<_>>()? })
    }

    pub async fn delete_memory(self, request: api::MemoryRef) -> Result<api::Empty> {
        let (agent, catalog) = (self.own_agent(&request.agent).await?.id, &self.service.catalog);
        let (class, name) = (Class::named(&request.class)?, request.name.as_deref().map(cut));
        self.call.describe(format_args!("{}: {}", class.name(), name.as_deref().unwrap_or("all")));
        let deleted = match class {
            Class::Records => catalog.delete_turns(&agent, name.as_deref()).await?,
            _ => catalog.delete_memory(&agent, class.name(), name.as_deref()).await?,
        };
        match name.filter(|_| deleted == 0) {
            Some(name) => Err(Code::FileNotFound.because(format!(
                "nothing is kept as {} in {}",
                check::quoted(&name),
                class.name()
            ))),
            None => Ok(api::Empty {}),
        }
    }
}
