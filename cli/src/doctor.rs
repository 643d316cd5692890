//! `doctor`: what this host can do, and the fix for what it cannot.

use crate::{args::ServerOptions, data_dir, output, self_test, server::config::Config};
use anyhow::Result;
use coppice_images::find_program;
use coppice_node_agent::{
    VmmChoice, host,
    vmm::{Qemu, Vmm},
};
use coppice_store::objects::S3;
use std::fs::{self, File};

#[derive(Default)]
struct Report {
    failed: bool,
    packages: Vec<&'static str>,
    commands: Vec<String>,
}

impl Report {
    fn say(&mut self, level: &str, text: &str) {
        self.failed |= level == "FAIL";
        let _ = output::line(&format!("{level:<5} {text}"));
    }

    fn need(&mut self, program: &str, package: &'static str) {
        if find_program(program).is_none() {
            self.say("FAIL", &format!("{program} is not installed"));
            self.packages.push(package);
        }
    }
}

pub async fn run(with_self_test: bool, options: &ServerOptions) -> Result<i32> {
    let (config, mut report) = (Config::load(options)?, Report::default());
    check_vmm(&config, &mut report);
    check_fuse(&mut report);
    if data_dir::cache()?.is_prepared(config.node.kernel.as_deref())? {
        report.say("ok", "the kernel and the base template are built");
        report.need("mke2fs", "e2fsprogs");
    } else {
        check_builders(&mut report);
    }
    if let Some(location) = config.store.url.as_deref().and_then(|url| url.strip_prefix("s3://")) {
        match S3::connect(location, config.store.endpoint.as_deref()).await {
            Ok(_) => report.say("ok", &format!("s3://{location} can be listed")),
            Err(error) => report.say("FAIL", &error.to_string()),
        }
    }
    check_isolation(&mut report);
    if !report.packages.is_empty() {
        report.commands.insert(
            0,
            format!(
                "apt-get update && apt-get install -y --no-install-recommends {}",
                report.packages.join(" ")
            ),
        );
    }
    if !report.commands.is_empty() {
        output::line(&format!("\nRun once, as root:\n    {}", report.commands.join("\n    ")))?;
    }
    if with_self_test && !report.failed {
        self_test::run(config, |step| report.say("ok", step))
            .await
            .unwrap_or_else(|error| report.say("FAIL", &format!("self-test: {error:#}")));
    }
    Ok(report.failed.into())
}

fn check_vmm(config: &Config, report: &mut Report) {
    match (config.node.vmm, host::firecracker_obstacle()) {
        (VmmChoice::Qemu, _) => {}
        (VmmChoice::Firecracker, Some(obstacle)) => {
            return report.say("FAIL", &format!("Firecracker cannot run here: {obstacle}"));
        }
        (VmmChoice::Auto, Some(obstacle)) => {
            report.say("warn", &format!("Firecracker cannot run here: {obstacle}"))
        }
        (_, None) => {
            if config.node.firecracker.is_none() {
                report.need("curl", "curl");
            }
            return report
                .say("ok", "KVM and cgroups are there for Firecracker; --self-test proves that it runs");
        }
    }
    match Qemu::find() {
        Ok(qemu) => report.say(
            "warn",
            &format!(
                "QEMU {} will emulate guests. It is slow and is not a security boundary",
                qemu.platform().version
            ),
        ),
        Err(error) => {
            report.say("FAIL", &error.to_string().replace("; `coppice doctor` gives the fix", ""));
            report.packages.push("qemu-system-x86");
        }
    }
}

fn check_fuse(report: &mut Report) {
    if File::options().read(true).write(true).open("/dev/fuse").is_ok() {
        report.say("ok", "/dev/fuse opens");
    } else {
        report.say("FAIL", "/dev/fuse does not open, and the pager needs it");
        report.commands.push("[ -e /dev/fuse ] || modprobe fuse; chmod 666 /dev/fuse".into());
    }
    if !rustix::process::geteuid().is_root() {
        report.need("fusermount3", "fuse3");
    }
}

fn check_builders(report: &mut Report) {
    coppice_images::TOOLS.into_iter().for_each(|(program, package)| report.need(program, package));
    let uid = rustix::process::geteuid();
    if uid.is_root() {
        return;
    }
    // Without root, the base template is built in a user namespace.
    report.need("newuidmap", "uidmap");
    let field = |line: &str, index| line.split(':').nth(index).unwrap_or_default().to_owned();
    let passwd = read("/etc/passwd");
    let name = passwd
        .lines()
        .find(|line| field(line, 2) == uid.as_raw().to_string())
        .map(|line| field(line, 0))
        .unwrap_or_else(|| uid.as_raw().to_string());
    let ranges = read("/etc/subuid");
    if !ranges.lines().any(|line| field(line, 0) == name) {
        report.say(
            "FAIL",
            &format!("{name} has no subordinate user ids, which building the base template needs"),
        );
        let end =
            |line: &str| Some(field(line, 1).parse::<u64>().ok()? + field(line, 2).parse::<u64>().ok()?);
        let first = ranges.lines().filter_map(end).max().unwrap_or(100_000);
        report.commands.push(format!(
            "usermod --add-subuids {first}-{last} --add-subgids {first}-{last} {name}",
            last = first + 65_535
        ));
    }
}

/// What lets one guest's data reach another, or the disk.
fn check_isolation(report: &mut Report) {
    let checks = [
        ("swap", host::memory("SwapTotal") > 0, "guests' memory can reach the disk. To stop it: swapoff -a"),
        (
            "KSM",
            read("/sys/kernel/mm/ksm/run").trim() == "1",
            "guests can probe each other's memory. To stop it: echo 2 > /sys/kernel/mm/ksm/run",
        ),
        (
            "SMT",
            read("/sys/devices/system/cpu/smt/active").trim() == "1",
            "guests on one core can spy on each other. To stop it: echo off > /sys/devices/system/cpu/smt/control",
        ),
    ];
    for (name, on, risk) in checks {
        if on {
            report.say("warn", &format!("{name} is on, so {risk}"))
        } else {
            report.say("ok", &format!("{name} is off"))
        }
    }
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}
