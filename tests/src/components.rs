//! Small components for the agent host, written as text.

use crate::{Server, sha256};

/// Each reports its payload, after it has run `body`. `imports` go at its top.
pub fn reporting(imports: &str, body: &str) -> Vec<u8> {
    let text = format!(
        r#"(component {imports}
          (core module $code
            (memory (export "memory") 4)
            (global $top (mut i32) (i32.const 16))
            (func (export "realloc") (param i32 i32 i32) (param $size i32) (result i32)
              (global.get $top)
              (global.set $top (i32.and (i32.add (i32.add (global.get $top) (local.get $size)) (i32.const 7)) (i32.const -8))))
            (func (export "handle") (param $brief i32) (result i32)
              {body}
              (i64.store (i32.const 4) (i64.load offset=48 (local.get $brief)))
              (i32.const 0)))
          (core instance $core (instantiate $code))
          (type $a (record (field "name" string) (field "description" string) (field "input-schema" string)))
          (export $tool "tool" (type $a))
          (type $b (record (field "name" string) (field "version" u64) (field "text" string)))
          (export $note "note" (type $b))
          (type $c (record (field "agent" string) (field "goal" string) (field "instructions" string) (field "time" string)
            (field "trigger" string) (field "trigger-name" string) (field "payload" string)
            (field "tools" (list $tool)) (field "notes" (list $note)) (field "context-bytes" u64)))
          (export $brief "brief" (type $c))
          (func (export "handle") (param "brief" $brief) (result (result string (error string)))
            (canon lift (core func $core "handle") (memory (core memory $core "memory")) (realloc (core func $core "realloc")))))"#
    );
    wat::parse_str(text).unwrap()
}

/// Returns its digest.
pub fn upload(server: &Server, component: Vec<u8>) -> String {
    let digest = format!("sha256:{}", sha256(&component));
    server.send(&format!("PUT /blobs/{digest}"), &[], component).ok();
    digest
}
