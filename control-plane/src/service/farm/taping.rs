//! Recording the calls into a sandbox, whichever API they came by. Its gate records the traffic.
//!
//! A call takes its place when it begins, and a process's end when a caller learns of it. So a replay waits where the
//! caller did.

use super::is_platforms;
use crate::{
    Result, now,
    service::{ByteStream, Caller, Replies, guest::Target},
};
use bytes::Bytes;
use coppice_proto::{
    Code, Id,
    guest::{Request, files::Action, reply::Kind, request::Call},
    node::RecordedStep,
};
use futures_util::{StreamExt, TryStreamExt, stream};

const MAX_STEPS: i64 = 10_000;
const TAIL: usize = 1024;
/// Of one upload.
const MAX_BODY: u64 = 4 << 30;

fn reads_a_file(call: &Call) -> bool {
    matches!(call, Call::ReadFile(_))
        || matches!(call, Call::Files(it) if matches!(it.action, Some(Action::Read(_))))
}

fn extend(tail: &mut Bytes, bytes: &[u8]) {
    let both = [&tail[..], &bytes[bytes.len().saturating_sub(TAIL)..]].concat();
    *tail = Bytes::copy_from_slice(&both[both.len().saturating_sub(TAIL)..]);
}

/// What a call's replies have said so far.
#[derive(Default)]
pub(super) struct Seen {
    step: RecordedStep,
    file: Option<Box<blake3::Hasher>>,
}

impl Seen {
    pub fn of(call: &Call) -> Seen {
        Seen { step: RecordedStep::default(), file: reads_a_file(call).then(Box::default) }
    }

    pub fn take(&mut self, reply: &Kind) {
        match (reply, &mut self.file) {
            (Kind::Process(process), _) => self.step.process = process.id.chars().take(64).collect(),
            (Kind::Output(output), _) if output.stderr => extend(&mut self.step.stderr_tail, &output.data),
            (Kind::Output(output), _) => extend(&mut self.step.tail, &output.data),
            (Kind::Exit(exit), _) => self.step.exit = Some(*exit),
            (Kind::Data(bytes), Some(file)) => {
                file.update(bytes);
                extend(&mut self.step.tail, bytes)
            }
            _ => {}
        }
    }

    pub fn step(&self) -> RecordedStep {
        RecordedStep {
            digest: self.file.as_ref().map(|it| it.finalize().to_string()).unwrap_or_default(),
            ..self.step.clone()
        }
    }
}

struct Taping {
    caller: Caller,
    recording: String,
    seen: Seen,
    /// Until it is recorded: the call, when it began, and its body's parcel.
    call: Option<(Call, i64, String)>,
}

impl Taping {
    async fn store(&self, name: &str, time: i64, step: &RecordedStep) -> Result<()> {
        let (service, id) = (&self.caller.service, &self.recording);
        service.catalog.record_step(id, name, time, &service.vault.seal_message(id, step)?, MAX_STEPS).await
    }

    /// It comes before the caller has the reply, so that what they do next is recorded after it.
    async fn take(&mut self, reply: &Result<Option<Kind>>) -> Result<()> {
        let failure = match reply {
            Err(fault) if is_platforms(fault) => return Ok(()),
            Err(fault) => fault.code.name(),
            Ok(reply) => {
                reply.iter().for_each(|it| self.seen.take(it));
                ""
            }
        };
        let is_known = !matches!(reply, Ok(Some(kind)) if !matches!(kind, Kind::Process(_)));
        if let Some((call, began, body)) = self.call.take_if(|_| is_known) {
            let name = if let Call::Start(start) = &call {
                format!("start {}", start.id)
            } else {
                Id::random("call").to_string()
            };
            let request = Some(Request { call: Some(call) });
            self.store(
                &name,
                began,
                &RecordedStep { request, body, failure: failure.into(), ..self.seen.step() },
            )
            .await?;
        }
        if let Ok(Some(Kind::Exit(_))) = reply {
            let step = self.seen.step();
            self.store(&format!("wait {}", step.process), now(), &step).await?;
        }
        Ok(())
    }
}

impl Caller {
    async fn tape_body(&self, recording: &str, name: &str, body: ByteStream) -> Result<ByteStream> {
        let packer = self.service.open_store().await?.parcels().place(&self.team, recording, name).pack();
        let pieces = stream::try_unfold((body, packer), async |(mut body, mut packer)| {
            match body.try_next().await? {
                Some(_) if packer.length() > MAX_BODY => {
                    Err(Code::TooLarge.because("an upload to a recorded sandbox can have 4 GiB"))
                }
                Some(bytes) => Ok(packer.add(&bytes).await.map(|()| Some((bytes, (body, packer))))?),
                None => Ok(packer.finish(Bytes::new()).await.map(|()| None)?),
            }
        });
        Ok(pieces.boxed())
    }

    pub(in crate::service) async fn call_recorded(
        &self,
        target: Target,
        mut call: Call,
        mut body: Option<ByteStream>,
    ) -> Result<Replies> {
        let (recording, mut parcel) = (target.sandbox.clone(), String::new());
        if let Call::Start(start) = &mut call {
            start.digests = true;
        }
        if let Some(bytes) = body.take() {
            parcel = Id::random("body").to_string();
            body = Some(self.tape_body(&recording, &parcel, bytes).await?);
        }
        let step = (call.could_change() || reads_a_file(&call)).then(|| (call.clone(), now(), parcel));
        let taping = Taping { caller: self.clone(), recording, seen: Seen::of(&call), call: step };
        let replies = stream::try_unfold(
            (self.call_audited(target, call, body).await?, taping),
            async |(mut replies, mut taping)| {
                let reply = replies.try_next().await;
                taping.take(&reply).await?;
                Ok(reply?.map(|reply| (reply, (replies, taping))))
            },
        );
        Ok(replies.boxed())
    }
}
