//! What a call to an OpenAI- or Anthropic-style API can use, and what it did. There is no I/O here.

use coppice_proto::node::{ModelCall, Tokens};
use serde::Deserialize;
use serde_json::Value;

const MAX_NAME: usize = 256;
const MAX_KEY: usize = 16;
const MAX_USAGE: usize = 8 << 10;
/// Events keep the usage in one of these.
const ENVELOPES: [&[u8]; 2] = [b"message", b"response"];

/// A field that comes twice is an error, so the provider cannot read another limit than the gate does.
#[derive(Deserialize)]
struct Asked {
    model: String,
    max_tokens: Option<u64>,
    max_completion_tokens: Option<u64>,
    max_output_tokens: Option<u64>,
    n: Option<u64>,
    best_of: Option<u64>,
    prompt: Option<Value>,
    background: Option<bool>,
}

pub fn is_free(path: &str) -> bool {
    ["/messages/count_tokens", "/responses/input_tokens"].iter().any(|end| path.ends_with(end))
}

/// `None` if there is no telling.
pub fn most_of(path: &str, body: &[u8]) -> Option<ModelCall> {
    let asked: Asked = serde_json::from_slice(body).ok()?;
    // A server can ignore the limit that belongs to another API.
    let limit = match path {
        _ if path.ends_with("/responses") => asked.max_output_tokens,
        _ if path.ends_with("/chat/completions") => asked.max_tokens.max(asked.max_completion_tokens),
        _ => asked.max_tokens,
    };
    // Each of a list is completed, unless that is a list of tokens.
    let prompts =
        asked.prompt.as_ref().and_then(Value::as_array).filter(|it| !it.iter().all(Value::is_number));
    (asked.background != Some(true) && asked.model.len() <= MAX_NAME).then(|| ModelCall {
        name: asked.model,
        // No tokeniser makes more than one of a byte.
        input_tokens: body.len() as u64,
        output_tokens: if path.ends_with("/embeddings") { Some(0) } else { limit.filter(|it| *it > 0) },
        choices: asked
            .n
            .max(asked.best_of)
            .unwrap_or(1)
            .max(1)
            .saturating_mul(prompts.map_or(1, Vec::len) as u64),
    })
}

/// Finds the `usage` of a JSON reply, or of each event of a stream, without holding either. It follows the
/// nesting, since a model can be made to write that word anywhere else.
#[derive(Default)]
pub struct Usage {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// The start of the latest string.
    key: Vec<u8>,
    in_envelope: bool,
    /// The usage so far, and the depth at which it ends.
    taking: Option<(Vec<u8>, usize)>,
    found: Option<Tokens>,
}

impl Usage {
    pub fn read(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if let Some((text, _)) = self.taking.as_mut().filter(|it| it.0.len() < MAX_USAGE) {
                text.push(byte);
            }
            match (self.in_string, byte) {
                (true, _) if std::mem::take(&mut self.is_escaped) => {}
                (true, b'"' | b'\n') => self.in_string = false,
                (true, _) => {
                    self.is_escaped = byte == b'\\';
                    self.key.extend((self.key.len() < MAX_KEY).then_some(byte));
                }
                (false, b'"') => {
                    self.in_string = true;
                    self.key.clear();
                }
                (false, b'{' | b'[') => self.open(byte),
                (false, b'}' | b']') => self.close(),
                _ => {}
            }
        }
    }

    fn open(&mut self, bracket: u8) {
        if self.key == b"usage"
            && self.taking.is_none()
            && (self.depth == 1 || (self.depth == 2 && self.in_envelope))
        {
            self.taking = Some((vec![bracket], self.depth));
        }
        if self.depth == 1 {
            self.in_envelope = bracket == b'{' && ENVELOPES.contains(&&*self.key);
        }
        self.key.clear();
        self.depth += 1;
    }

    fn close(&mut self) {
        self.depth = self.depth.saturating_sub(1);
        let depth = self.depth;
        let Some((text, _)) = self.taking.take_if(|it| it.1 == depth) else { return };
        let usage: Value = serde_json::from_slice(&text).unwrap_or_default();
        let count = |pointers: &[&str]| pointers.iter().filter_map(|it| usage.pointer(it)?.as_u64()).max();
        let (input, output) =
            (count(&["/input_tokens", "/prompt_tokens"]), count(&["/output_tokens", "/completion_tokens"]));
        if input.or(output).is_none() {
            return;
        }
        // OpenAI counts cached tokens as input too, and Anthropic does not.
        let cached = count(&["/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens"]);
        // The counts of a stream only rise, and an event can leave some out.
        let found = self.found.get_or_insert_default();
        found.input = found.input.max(input.unwrap_or(0).saturating_sub(cached.unwrap_or(0)));
        found.output = found.output.max(output.unwrap_or(0));
        found.cache_read = found.cache_read.max(cached.or(count(&["/cache_read_input_tokens"])).unwrap_or(0));
        found.cache_write = found.cache_write.max(count(&["/cache_creation_input_tokens"]).unwrap_or(0));
    }

    pub fn tokens(&self) -> Option<Tokens> {
        self.found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_found_however_it_arrives_and_only_where_the_provider_puts_it() {
        let cases = [
            (
                r#"{"usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}}"#,
                Some([5, 2, 4, 0]),
            ),
            (
                "event: a\ndata: {\"message\":{\"usage\":{\"input_tokens\":3,\"output_tokens\":1,\"cache_creation_input_tokens\":7}}}\n\n\
                 : it's \"fine\ndata: {\"usage\":{\"output_tokens\":8}}\n\n",
                Some([3, 8, 0, 7]),
            ),
            (
                r#"data: {"response":{"output":[],"usage":{"input_tokens":6,"output_tokens":1}}}"#,
                Some([6, 1, 0, 0]),
            ),
            (r#"{"content":[{"input":{"usage":{"input_tokens":1}}}],"usage":null}"#, None),
            (r#"{"text":"\"},\"usage\":{\"input_tokens\":1}","delta":{"usage":{"input_tokens":1}}}"#, None),
        ];
        for (reply, expected) in cases {
            for size in [1, 7, reply.len()] {
                let mut usage = Usage::default();
                reply.as_bytes().chunks(size).for_each(|piece| usage.read(piece));
                let found = usage.tokens().map(|it| [it.input, it.output, it.cache_read, it.cache_write]);
                assert_eq!(found, expected, "{reply}");
            }
        }
    }

    #[test]
    fn a_request_that_could_be_read_two_ways_has_no_bound() {
        let most = |body: &str| {
            most_of("/v1/chat/completions", body.as_bytes()).map(|it| (it.output_tokens, it.choices))
        };
        assert_eq!(
            most(r#"{"model":"m","max_tokens":1,"max_completion_tokens":9,"n":3}"#),
            Some((Some(9), 3))
        );
        assert_eq!(most(r#"{"model":"m","max_tokens":0}"#), Some((None, 1)));
        assert_eq!(most(r#"{"model":"m","max_output_tokens":1}"#), Some((None, 1)));
        assert_eq!(most(r#"{"model":"m","n":2,"prompt":["a",[1,2],"c"]}"#), Some((None, 6)));
        assert_eq!(most(r#"{"model":"m","prompt":[1,2]}"#), Some((None, 1)));
        for body in
            [r#"{"model":"m","max_tokens":1,"max_tokens":9}"#, r#"{"model":"m","background":true}"#, "{}"]
        {
            assert_eq!(most(body), None, "{body}");
        }
    }
}
