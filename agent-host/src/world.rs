//! The WIT world, whose five calls are each an act on the line.

use crate::isolate::Isolate;
use coppice::agent::host::{self, Content, Failure, Memory, Message, Note, Role, Tool, ToolCall, When};
use coppice_proto::agent::{self as wire, Outcome, act::Kind};

wasmtime::component::bindgen!({ path: "wit", world: "agent", imports: { default: trappable } });

type Answer<T> = wasmtime::Result<Result<T, Failure>>;

const ROLES: [(Role, wire::Role); 4] = [
    (Role::System, wire::Role::System),
    (Role::User, wire::Role::User),
    (Role::Assistant, wire::Role::Assistant),
    (Role::Tool, wire::Role::Tool),
];

fn note(wire::Note { name, version, text }: wire::Note) -> Note {
    Note { name, version, text }
}

impl From<wire::Brief> for Brief {
    fn from(it: wire::Brief) -> Brief {
        let tool = |wire::Tool { name, description, input_schema }| Tool { name, description, input_schema };
        Brief {
            agent: it.agent,
            goal: it.goal,
            instructions: it.instructions,
            time: it.time,
            trigger: it.trigger,
            trigger_name: it.trigger_name,
            payload: it.payload,
            tools: it.tools.into_iter().map(tool).collect(),
            notes: it.notes.into_iter().map(note).collect(),
            context_bytes: it.context_bytes,
        }
    }
}

impl From<wire::Message> for Message {
    fn from(it: wire::Message) -> Message {
        let (role, wire::Message { text, calls, call_id, source, .. }) = (ROLES[it.role() as usize].0, it);
        let call = |wire::ToolCall { id, name, arguments }| ToolCall { id, name, arguments };
        Message { role, text, calls: calls.into_iter().map(call).collect(), call_id, source }
    }
}

impl From<Message> for wire::Message {
    fn from(Message { role, text, calls, call_id, source }: Message) -> wire::Message {
        let call = |ToolCall { id, name, arguments }| wire::ToolCall { id, name, arguments };
        let (role, calls) = (ROLES[role as usize].1.into(), calls.into_iter().map(call).collect());
        wire::Message { role, text, calls, call_id, source }
    }
}

impl Isolate {
    fn ask<T>(&mut self, act: Kind, take: impl FnOnce(Outcome) -> T) -> Answer<T> {
        let answer = self.line.ask(act).map_err(|failure| self.stop(failure))?;
        Ok(answer.map(take).map_err(|wire::Failure { code, message }| Failure { code, message }))
    }
}

impl host::Host for Isolate {
    fn call_model(&mut self, messages: Vec<Message>, tools: Vec<Tool>) -> Answer<Message> {
        let tool = |Tool { name, description, input_schema }| wire::Tool { name, description, input_schema };
        let (messages, tools) =
            (messages.into_iter().map(Into::into).collect(), tools.into_iter().map(tool).collect());
        self.ask(Kind::CallModel(wire::CallModel { messages, tools }), |it| {
            it.message.unwrap_or_default().into()
        })
    }

    fn call_tool(&mut self, name: String, arguments: String, intent: Option<String>) -> Answer<Content> {
        self.ask(Kind::CallTool(wire::CallTool { name, arguments, intent }), |it| {
            let wire::Content { text, is_error, digest } = it.content.unwrap_or_default();
            Content { text, is_error, digest }
        })
    }

    fn ask_owner(&mut self, question: String) -> Answer<String> {
        self.ask(Kind::AskOwner(question), |it| it.answer)
    }

    fn remember(&mut self, what: Memory) -> Answer<Note> {
        let act = match what {
            Memory::Write((name, text)) => Kind::WriteNote(wire::Note { name, text, version: 0 }),
            Memory::Read((name, version)) => {
                Kind::ReadNote(wire::Note { name, version: version.unwrap_or(0), text: String::new() })
            }
            Memory::Recall(digest) => Kind::Recall(digest),
        };
        self.ask(act, |it| note(it.note.unwrap_or_default()))
    }

    fn set_trigger(&mut self, name: String, when: When, message: String) -> Answer<()> {
        let mut it = wire::SetTrigger { name, message, ..Default::default() };
        match when {
            When::Never => {}
            When::After(span) => it.after = Some(span),
            When::At(time) => it.at = Some(time),
            When::Cron(pattern) => it.cron = Some(pattern),
            When::ApprovalAnswered(id) => it.approval = Some(id),
            When::SandboxEnded(id) => it.sandbox = Some(id),
            When::TaskEnded(id) => it.task = Some(id),
        }
        self.ask(Kind::SetTrigger(it), drop)
    }
}
