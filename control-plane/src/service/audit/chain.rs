//! The form of a team's chain, and checking one. Nothing here knows the catalog.

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, UnparsedPublicKey};
use coppice_gate::audit::Record;
use coppice_proto::api::AuditVerification;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::io::{self, BufRead, Read};

const MAX_PROBLEMS: usize = 100;
const MAX_LINE: u64 = 2 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Line {
    pub position: i64,
    pub previous: String,
    pub copied: String,
    pub record: Record,
}

pub fn hash(line: &[u8]) -> String {
    blake3::hash(line).to_string()
}

/// `record` is JSON, and is kept byte for byte so that its spool's chain can be checked too.
pub fn line(position: i64, previous: &str, spool: &str, copied: &str, record: &str) -> String {
    format!(
        r#"{{"position":{position},"previous":"{previous}","spool":{},"copied":"{copied}","record":{record}}}"#,
        json!(spool)
    )
}

/// What a signature says of a checkpoint. They differ so that an old end cannot pass for a start.
#[derive(Clone, Copy)]
pub enum Claim {
    End,
    /// Retention has dropped all before it.
    Kept,
    /// An export was asked to start there.
    After,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub team: String,
    pub position: i64,
    pub hash: String,
    pub signature: String,
}

impl Checkpoint {
    fn text(&self, claim: Claim) -> String {
        format!(
            "coppice {} {} {} {}",
            ["audit", "kept", "after"][claim as usize],
            self.team,
            self.position,
            self.hash
        )
    }

    pub fn signed(key: &Ed25519KeyPair, claim: Claim, team: &str, position: i64, hash: String) -> Checkpoint {
        let unsigned = Checkpoint { team: team.into(), position, hash, signature: String::new() };
        Checkpoint { signature: hex::encode(key.sign(unsigned.text(claim).as_bytes())), ..unsigned }
    }

    pub fn holds(&self, claim: Claim, public_key: &str) -> bool {
        let (Ok(key), Ok(signature)) = (hex::decode(public_key), hex::decode(&self.signature)) else {
            return false;
        };
        UnparsedPublicKey::new(&ED25519, key).verify(self.text(claim).as_bytes(), &signature).is_ok()
    }

    /// From `POSITION:HASH:SIGNATURE`.
    pub fn parse(team: &str, text: &str) -> Option<Checkpoint> {
        let [position, hash, signature] = Vec::from_iter(text.trim().split(':')).try_into().ok()?;
        Some(Checkpoint {
            team: team.into(),
            position: position.parse().ok()?,
            hash: hash.into(),
            signature: signature.into(),
        })
    }

    pub fn as_line(&self, public_key: &str) -> String {
        format!("{}\n", json!({ "checkpoint": self, "public_key": public_key }))
    }
}

/// Follows a chain from a checkpoint. After a problem it goes on from the line that it has.
pub struct Verifier {
    pub at: Checkpoint,
    found: AuditVerification,
}

impl Verifier {
    pub fn new(start: Checkpoint, claims: &[Claim], public_key: &str) -> Verifier {
        let is_signed = claims.iter().any(|claim| start.holds(*claim, public_key));
        let mut verifier = Verifier {
            at: start,
            found: AuditVerification { public_key: public_key.into(), ..Default::default() },
        };
        if !is_signed {
            verifier.object("the first checkpoint is not signed by that key".into());
        }
        verifier
    }

    pub fn object(&mut self, problem: String) {
        if self.found.problems.len() < MAX_PROBLEMS {
            self.found.problems.push(problem);
        }
    }

    /// Returns it if it follows the one before.
    pub fn take(&mut self, bytes: &[u8]) -> Option<Line> {
        let (last, line) =
            (self.at.position, serde_json::from_slice::<Line>(bytes).ok().filter(|it| it.position > 0));
        let problem = match &line {
            None => Some(format!("what follows record {last} is no record")),
            Some(it) if it.position - 1 != last => {
                Some(format!("record {} follows record {last}: some were dropped or reordered", it.position))
            }
            Some(it) if it.previous != self.at.hash => {
                Some(format!("record {last} or {} has been changed", it.position))
            }
            Some(_) => None,
        };
        (self.at.position, self.at.hash) =
            (line.as_ref().map_or(last.saturating_add(1), |it| it.position), hash(bytes));
        self.found.records += 1;
        let gap =
            line.as_ref().and_then(|it| Some(format!("record {}: {}", it.position, it.record.gap.as_ref()?)));
        problem.iter().cloned().chain(gap).for_each(|it| self.object(it));
        line.filter(|_| problem.is_none())
    }

    pub fn finish(mut self, end: Option<Checkpoint>) -> AuditVerification {
        let last = self.at.position;
        match &end {
            None => self.object(format!("it is cut short: no checkpoint follows record {last}")),
            Some(end) if end.team != self.at.team || !end.holds(Claim::End, &self.found.public_key) => {
                self.object("the last checkpoint is not signed by that key".into())
            }
            Some(end) if end.position != last => {
                self.object(format!("it ends at record {last}, and its checkpoint is at {}", end.position))
            }
            Some(end) if end.hash != self.at.hash => self.object(format!("record {last} has been changed")),
            Some(end) => self.found.checkpoint = format!("{}:{}:{}", end.position, end.hash, end.signature),
        }
        self.found
    }
}

#[derive(Deserialize)]
struct Frame {
    checkpoint: Checkpoint,
    public_key: String,
}

/// With no key, it takes the export's own.
pub fn verify_export(mut export: impl BufRead, public_key: Option<&str>) -> io::Result<AuditVerification> {
    if public_key.is_some_and(|key| !hex::decode(key).is_ok_and(|bytes| bytes.len() == 32)) {
        return Err(io::Error::other("the public key to check it by must be 64 hexadecimal digits"));
    }
    let mut next = || {
        let mut line = Vec::new();
        let count = export.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
        line.pop_if(|last| *last == b'\n');
        io::Result::Ok((count > 0).then_some(line))
    };
    let frame = |line: &[u8]| serde_json::from_slice::<Frame>(line).ok();
    let first = next()?.as_deref().and_then(frame);
    let first = first.ok_or_else(|| {
        io::Error::other("its first line is not a checkpoint, as that of `coppice audit export` is")
    })?;
    let mut verifier = Verifier::new(
        first.checkpoint,
        &[Claim::Kept, Claim::After],
        public_key.unwrap_or(&first.public_key),
    );
    let mut end = None;
    while let Some(line) = next()? {
        if line.trim_ascii().is_empty() {
            continue;
        }
        end = line.starts_with(b"{\"checkpoint\"").then(|| frame(&line)).flatten().map(|it| it.checkpoint);
        if end.is_none() {
            verifier.take(&line);
        }
    }
    Ok(verifier.finish(end))
}
