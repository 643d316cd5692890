//! `template build`: uploading what the server lacks, and following the build.

use super::grants;
use crate::{
    args::BuildOptions,
    client::{Answer, Client},
    files, output, progress,
    units::show_size,
};
use anyhow::{Context, Result, ensure};
use coppice_images::{
    Archive, Digest, Ignore, MAX_BLOB, Part,
    dockerfile::{Dockerfile, MAX_DOCKERFILE},
};
use coppice_proto::{
    Code, Fault,
    api::{BlobPiece, BlobRef, CreateBuildRequest, ReadBuildRequest, TemplateRef},
};
use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

const PIECE: u64 = 256 << 10;

pub async fn run(mut client: Client, mut options: BuildOptions) -> Result<()> {
    // As in `docker build -t NAME .`. No name starts that way.
    if options.context.is_none() {
        options.context = options.name.take_if(|name| name.starts_with(['.', '/'])).map(Into::into);
    }
    if options.image.is_none() && options.archive.is_none() && options.tar.is_none() {
        options.file.get_or_insert_with(|| options.context.clone().unwrap_or_default().join("Dockerfile"));
    }
    if let Some(context) = &options.context {
        ensure!(context.is_dir(), "the context {} is not a directory", context.display());
    }
    let argument = |text: &String| match text.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((text.clone(), std::env::var(text).ok()?)),
    };
    let mut request = CreateBuildRequest {
        names: options.name.iter().chain(&options.tag).cloned().collect(),
        image: options.image,
        args: options.build_arg.iter().filter_map(argument).collect(),
        target: options.target,
        no_cache: options.no_cache,
        grant: Some(grants::of(options.reach)?),
        cpus: options.shape.cpus,
        memory_bytes: options.shape.memory,
        disk_bytes: options.shape.disk,
        start: options.start.map(argv).unwrap_or_default(),
        start_entrypoint: options.start_entrypoint,
        ready: options.ready.map(argv).unwrap_or_default(),
        ready_port: options.ready_port.map(u32::from),
        ready_timeout_seconds: options.ready_timeout.map(|time| time.as_secs()),
        timeout_seconds: options.timeout.map(|time| time.as_secs()),
        ..Default::default()
    };
    if let Some(path) = &options.file {
        if let Some(part) = read_dockerfile(path, options.context.as_deref(), &mut request)? {
            request.context = Some(upload(&mut client, (part.digest()?, part)).await?);
        }
    } else if let Some(path) = &options.archive {
        let found = Archive::open(path).and_then(|archive| archive.image(options.wanted.as_deref()));
        for blob in found.with_context(|| path.display().to_string())? {
            request.layers.push(upload(&mut client, blob).await?);
        }
        request.config = Some(request.layers.remove(0));
    } else if let Some(path) = &options.tar {
        request
            .layers
            .push(upload(&mut client, read_root(path).with_context(|| path.display().to_string())?).await?);
    }
    let build = client.create_build(request).await.answer()?.id;
    if options.no_wait {
        return output::line(&build);
    }
    output::aside(&format!(
        "build {build}; it goes on after Ctrl-C, until `coppice template cancel {build}`"
    ));
    output::line(&follow(&mut client, build, io::stderr()).await?)
}

/// As in a Dockerfile.
fn argv(command: String) -> Vec<String> {
    serde_json::from_str(&command).unwrap_or_else(|_| vec!["/bin/sh".into(), "-c".into(), command])
}

fn read_text(path: &Path) -> Result<String> {
    files::text(path, MAX_DOCKERFILE as u64 >> 20)
}

/// Returns the context, if the Dockerfile reads it.
fn read_dockerfile(
    path: &Path,
    context: Option<&Path>,
    request: &mut CreateBuildRequest,
) -> Result<Option<Part>> {
    let mut read = || {
        let text = read_text(path)?;
        let file = Dockerfile::parse(request.dockerfile.insert(text), &request.args)?;
        anyhow::Ok(file.reads_context(request.target.as_deref())?)
    };
    if !read().with_context(|| path.display().to_string())? {
        return Ok(None);
    }
    let top = context.or(path.parent()).filter(|top| *top != "").unwrap_or(".".as_ref());
    let ignore = match [path.with_added_extension("dockerignore"), top.join(".dockerignore")]
        .into_iter()
        .find(|it| it.exists())
    {
        Some(path) => (|| anyhow::Ok(Ignore::parse(&read_text(&path)?)?))()
            .with_context(|| path.display().to_string())?,
        None => Ignore::default(),
    };
    coppice_images::pack_context(top, &ignore)
        .map(Some)
        .with_context(|| format!("the context {}", top.display()))
}

fn read_root(path: &Path) -> Result<(Digest, Part)> {
    let path = if path == "-" { "/dev/stdin".as_ref() } else { path };
    let mut file = File::open(path)?;
    ensure!(!path.is_dir(), "it is a directory; give a tar of it, or for an OCI layout use --archive");
    if !path.is_file() {
        let mut pipe = std::mem::replace(&mut file, tempfile::tempfile()?).take(MAX_BLOB + 1);
        io::copy(&mut pipe, &mut file)?;
    }
    let is_image = Archive::of_plain_tar(file.try_clone()?).is_ok_and(|archive| archive.holds_an_image());
    ensure!(!is_image, "it holds an image and not a root filesystem; use --archive");
    let part = Part::whole(file)?;
    ensure!(part.size() <= MAX_BLOB, "it is over the limit of {}", show_size(MAX_BLOB));
    Ok((part.digest()?, part))
}

pub async fn upload(client: &mut Client, (digest, mut part): (Digest, Part)) -> Result<String> {
    let digest = digest.to_string();
    match client.get_blob(BlobRef { digest: digest.clone() }).await.answer() {
        Err(fault) if fault.code == Code::BlobNotFound => {}
        found => return Ok(found?.digest),
    }
    let bar = progress::bytes("uploading", Some(part.size()));
    let first = BlobPiece { digest, end: part.size() == 0, ..BlobPiece::default() };
    // After a failed read the upload has no end, and is refused.
    let rest = std::iter::from_fn(move || {
        let mut data = vec![0; part.size().min(PIECE) as usize];
        part.read_exact(&mut data).ok().filter(|()| !data.is_empty())?;
        bar.inc(data.len() as u64);
        Some(BlobPiece { data: data.into(), end: part.size() == 0, ..BlobPiece::default() })
    });
    let uploaded = client.put_blob(tokio_stream::iter([first].into_iter().chain(rest))).await;
    progress::clear();
    Ok(uploaded.answer()?.digest)
}

/// Copies the log, and returns the template's id.
pub async fn follow(client: &mut Client, build: String, mut log: impl Write) -> Result<String> {
    progress::clear();
    let mut events = client.read_build(ReadBuildRequest { build, offset: 0 }).await.answer()?;
    loop {
        let event =
            events.message().await.map_err(Fault::from)?.context("the server broke off the build's log")?;
        // Progress bars redraw their line.
        let _ = log
            .write_all(output::printable(&event.text.replace("\r\n", "\n").replace('\r', "\n")).as_bytes());
        match event.build.map(|build| (build.template, build.error)) {
            Some((_, Some(error))) => {
                return Err(Code::named(&error.code)
                    .unwrap_or(Code::BuildFailed)
                    .because(error.message)
                    .into());
            }
            Some((template, None)) => return Ok(template.unwrap_or_default()),
            None => {}
        }
    }
}

/// A create would build the image by itself, but in silence.
pub async fn pull_if_missing(client: &mut Client, image: Option<&String>) -> Result<()> {
    let Some(image) = image else { return Ok(()) };
    let template = image.parse::<coppice_images::Reference>()?.to_string();
    if client
        .get_template(TemplateRef { template })
        .await
        .answer()
        .is_err_and(|it| it.code == Code::TemplateNotFound)
    {
        let build = client
            .create_build(CreateBuildRequest { image: Some(image.clone()), ..Default::default() })
            .await
            .answer()?;
        follow(client, build.id, io::stderr()).await?;
    }
    Ok(())
}
