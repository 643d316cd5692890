//! Takes calls from the node, one per stream, and hands each to its module.

use crate::{Machine, compare, files, net, process, usage, vitals};
use coppice_link::{Link, Stream};
use coppice_proto::{
    Code, Fault, framing,
    guest::{Empty, Reply, Request, reply::Kind, request::Call},
};
use std::{error::Error, fmt::Display, io, rc::Rc};
use tokio::io::{AsyncWrite, AsyncWriteExt};

pub async fn serve(link: Link, machine: Rc<Machine>) {
    while let Some(mut stream) = link.accept().await {
        let machine = machine.clone();
        tokio::task::spawn_local(async move {
            let request: Request = framing::receive(&mut stream, framing::MAX_REQUEST).await?;
            answer(request, stream, &machine).await
        });
    }
}

async fn answer(request: Request, mut stream: Stream, machine: &Rc<Machine>) -> io::Result<()> {
    let processes = &machine.processes;
    let result = match request.call {
        Some(Call::Identify(identity)) => machine.identity.borrow_mut().take_on(identity, processes),
        Some(Call::Sync(_)) => {
            // A snapshot is about to be taken, and each of its clones would do this again.
            processes.tidy();
            return files::sync(stream);
        }
        Some(Call::Quiesce(_)) => {
            // SAFETY: a bare system call. From PID 1, -1 means every other process.
            unsafe { libc::kill(-1, libc::SIGSTOP) };
            return files::sync(stream);
        }
        Some(Call::Compare(request)) => {
            return files::on_a_thread(stream, move |stream| compare::slots(&request.path, stream));
        }
        Some(Call::Start(start)) => process::start(machine, start, &mut stream).await,
        Some(Call::Read(read)) => process::read(machine, read, &mut stream).await,
        Some(Call::Stdin(stdin)) => process::write_stdin(processes, stdin, &mut stream).await,
        Some(Call::Signal(signal)) => process::signal(processes, signal).await,
        Some(Call::Resize(resize)) => {
            processes.get(&resize.id).and_then(|process| process.resize(resize.size.unwrap_or_default()))
        }
        Some(Call::Dial(port)) => net::dial(port, &mut stream).await,
        Some(Call::List(_)) => process::list(processes, &mut stream).await,
        Some(Call::ReadFile(target)) => return files::transfer(machine, target, stream, files::read_file),
        Some(Call::WriteFile(target)) => return files::transfer(machine, target, stream, files::write_file),
        Some(Call::ReadArchive(target)) => {
            return files::transfer(machine, target, stream, files::read_archive);
        }
        Some(Call::WriteArchive(target)) => {
            return files::transfer(machine, target, stream, files::write_archive);
        }
        Some(Call::Files(request)) => return files::manage::answer(machine, request, stream).await,
        Some(Call::Watcher(request)) => files::watch::read(&machine.watchers, request, &mut stream).await,
        Some(Call::Usage(_)) => usage::report(machine, &mut stream).await,
        Some(Call::Vitals(_)) => reply(&mut stream, Kind::Vitals(vitals::take())).await,
        None => {
            Err(Code::GuestError
                .because("this sandbox's guest-init predates that call; create a new sandbox"))
        }
    };
    conclude(&mut stream, result).await
}

pub async fn reply(stream: &mut (impl AsyncWrite + Unpin), kind: Kind) -> Result<(), Fault> {
    framing::send(stream, &Reply { kind: Some(kind) }).await.map_err(failed("the link"))
}

pub async fn conclude(stream: &mut Stream, result: Result<(), Fault>) -> io::Result<()> {
    let kind = result.map_or_else(|fault| Kind::Fault(fault.into()), |()| Kind::Done(Empty {}));
    framing::send(stream, &Reply { kind: Some(kind) }).await?;
    stream.shutdown().await
}

/// Turns an error of the guest's kernel into a fault that names `what`.
pub fn failed<E: Into<io::Error>>(what: impl Display) -> impl FnOnce(E) -> Fault {
    move |error| {
        let error = error.into();
        let code = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Code::FileNotFound,
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
            io::ErrorKind::ConnectionRefused => Code::PortClosed,
            io::ErrorKind::IsADirectory => Code::IsADirectory,
            io::ErrorKind::StorageFull => Code::DiskFull,
            io::ErrorKind::ArgumentListTooLong | io::ErrorKind::FileTooLarge => Code::TooLarge,
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidFilename | io::ErrorKind::CrossesDevices => {
                Code::InvalidArgument
            }
            _ => Code::GuestError,
        };
        let mut message = format!("{what}: {error}");
        for cause in std::iter::successors(error.source(), |cause| (*cause).source()) {
            message += &format!(": {cause}");
        }
        // Names come from the caller and can be of any length.
        code.because(&message[message.ceil_char_boundary(message.len().saturating_sub(1000))..])
    }
}
