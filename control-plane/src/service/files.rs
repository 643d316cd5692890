//! Files and directories, streamed in and out of a sandbox.

use super::{
    ByteStream, Caller, check,
    guest::{Target, unexpected},
};
use crate::service::access::Role;
use crate::{Result, catalog::SandboxRow};
use coppice_proto::{
    api,
    guest::{self, reply::Kind, request::Call},
};
use futures_util::{StreamExt, TryStreamExt, stream};

impl Caller {
    pub async fn read_file(self, file: api::FileRef) -> Result<ByteStream> {
        self.download(file, Call::ReadFile).await
    }

    pub async fn read_archive(self, file: api::FileRef) -> Result<ByteStream> {
        self.download(file, Call::ReadArchive).await
    }

    pub async fn write_file(self, mut file: api::FileRef, body: ByteStream) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let octal = |mode: String| {
            let parsed = u32::from_str_radix(&mode, 8).ok().filter(|mode| *mode <= 0o7777);
            parsed.ok_or_else(|| {
                check::invalid(format!(
                    "the mode {} is not octal permissions such as 644",
                    check::quoted(&mode)
                ))
            })
        };
        let mode = file.mode.take().map(octal).transpose()?;
        let (row, file) = self.locate(file).await?;
        self.upload_as_step(&row, Call::WriteFile(guest::Target { mode, ..file }), body).await
    }

    pub async fn write_archive(self, file: api::FileRef, body: ByteStream) -> Result<api::Empty> {
        let (row, file) = self.locate(file).await?;
        self.upload_as_step(&row, Call::WriteArchive(file), body).await
    }

    /// Waits for the first bytes, so that a missing file is the call's error and not the stream's.
    async fn download(self, file: api::FileRef, call: fn(guest::Target) -> Call) -> Result<ByteStream> {
        let (row, file) = self.locate(file).await?;
        let mut bytes =
            self.call_guest(Target::of(&row), call(file), None).await?.map(|reply| match reply? {
                Kind::Data(bytes) => Ok(bytes),
                _ => Err(unexpected()),
            });
        Ok(match bytes.try_next().await? {
            Some(first) => stream::iter([Ok(first)]).chain(bytes).boxed(),
            None => stream::empty().boxed(),
        })
    }

    pub(super) async fn locate(&self, file: api::FileRef) -> Result<(SandboxRow, guest::Target)> {
        self.need(Role::Member)?;
        if file.path.is_empty() {
            return Err(check::invalid("path is missing"));
        }
        if file.mode.is_some() {
            return Err(check::invalid("mode applies only to writing one file"));
        }
        let user = file.user.unwrap_or_default();
        check::path("path", &file.path).and(check::path("user", &user))?;
        Ok((self.entered_sandbox(&file.sandbox).await?, guest::Target { path: file.path, user, mode: None }))
    }
}
