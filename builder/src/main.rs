//! Carries out one step of a build, in a VM that is thrown away afterwards. `builder.proto` gives its protocol.
//!
//! It changes its root to the disk before it writes there, so the kernel keeps every path and link inside.

mod copy;
mod disk;
mod run;
mod tree;
mod unpack;

use anyhow::{Context, Result, bail, ensure};
use coppice_guest_init::users::User;
use coppice_proto::{
    builder::{Outcome, Step, step::Action},
    framing,
};
use disk::Disk;
use prost::Message;
use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    os::fd::AsFd,
    path::Path,
};

fn main() -> Result<()> {
    ensure!(
        std::env::current_exe()? == Path::new(coppice_proto::BUILDER_PATH),
        "this program runs only in a Coppice build's VM"
    );
    let mut input =
        BufReader::with_capacity(256 << 10, File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let outcome = match read_step(&mut input).and_then(|step| carry_out(step, &mut input)) {
        Ok((disk_bytes, used_bytes)) => Outcome { disk_bytes, used_bytes, ..Outcome::default() },
        Err(error) => {
            let is_full =
                error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::StorageFull);
            Outcome {
                failure: Some(format!("{:.1000}", format!("{error:#}"))),
                is_full,
                ..Outcome::default()
            }
        }
    };
    Ok(io::stdout().write_all(&outcome.encode_to_vec())?)
}

fn read_step(input: &mut impl Read) -> Result<Step> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut bytes = vec![0; (u32::from_le_bytes(length) as usize).min(framing::MAX_REQUEST)];
    input.read_exact(&mut bytes)?;
    Ok(Step::decode(&*bytes)?)
}

fn carry_out(step: Step, body: &mut BufReader<File>) -> Result<(u64, u64)> {
    let mut disk = Disk::mount(step.limit_bytes).context("cannot mount the disk")?;
    match step.action {
        Some(Action::Unpack(layer)) => {
            disk.enter()?;
            unpack::layer(&mut disk, body, &layer.diff_id)?
        }
        Some(Action::Copy(request)) => {
            let source = File::open(disk::source(request.source, body)?)?;
            disk.enter()?;
            copy::copy(&mut disk, &source, &request)?
        }
        Some(Action::Run(request)) => run::run(&mut disk, &request, body)?,
        Some(Action::MakeDirectory(request)) => {
            disk.enter()?;
            let user = User::find(&request.user).map_err(|fault| anyhow::anyhow!(fault.message))?;
            tree::make_directories(request.path.as_ref(), (user.uid, user.gid))?
        }
        None => bail!("the step has no action"),
    }
    disk.close()
}
