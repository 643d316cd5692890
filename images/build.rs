//! Builds guest-init and the builder as static binaries, for the library to carry.

use std::{env, error::Error, path::PathBuf, process::Command};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn Error>> {
    for input in [
        "builder",
        "guest-init",
        "link/src",
        "proto/src",
        "proto/coppice/builder",
        "proto/coppice/guest",
        "Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    // Beside the outer build's profiles, so that they and clippy share one build of it.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir =
        out.ancestors().nth(4).ok_or("OUT_DIR is not inside a target directory")?.join("guest-init");
    let built = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--locked",
            "--package",
            "coppice-guest-init",
            "--package",
            "coppice-builder",
            "--examples",
            "--profile",
            "guest",
            "--target",
            TARGET,
        ])
        .arg("--target-dir")
        .arg(&target_dir)
        // Images need no libc. Naming the target keeps this flag from build scripts and macros.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()?;
    if !built.success() {
        return Err("the guests' programs did not build".into());
    }
    println!("cargo::rustc-env=GUEST_PROGRAMS={}", target_dir.join(TARGET).join("guest/examples").display());
    Ok(())
}
