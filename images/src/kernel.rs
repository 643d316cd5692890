//! The guest kernel in the form that VMMs boot, and the initramfs that holds guest-init.

use crate::{Cache, Disk, Error, Result, apt::Apt, cache::run_recipe};
use cpio::NewcBuilder;
use std::{
    fs::{self, File},
    io::Cursor,
    path::{Path, PathBuf},
};

const RECIPE: &str = include_str!("../recipes/kernel.sh");
const GUEST_INIT: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/guest-init"));

#[derive(Clone)]
pub struct Kernel {
    /// An uncompressed ELF.
    pub image: PathBuf,
    pub initramfs: PathBuf,
    /// The whole module tree, for guests to load from on demand.
    pub modules: Disk,
    /// Changes with the kernel and with guest-init.
    pub digest: String,
}

impl Cache {
    /// The kernel in `package`, or else the distribution's cloud kernel.
    pub fn kernel(&self, package: Option<&Path>) -> Result<Kernel> {
        let folder = self.get_or_make("kernel", &inputs(package)?, |folder| {
            tracing::info!("preparing the guest kernel; this happens once");
            match package {
                Some(package) => {
                    run_recipe("the kernel recipe", RECIPE, folder, [fs::canonicalize(package)?])?
                }
                None => run_recipe("the kernel recipe", RECIPE, folder, [Apt::new()?.download_kernel()?])?,
            }
            fs::write(folder.join("vmlinux"), extract_elf(&fs::read(folder.join("vmlinuz"))?)?)?;
            Disk::seal(folder.join("modules.ext4"))
        })?;
        let modules = Disk::open(folder.join("modules.ext4"))?;
        let digest =
            blake3::Hasher::new().update(modules.digest.as_bytes()).update(GUEST_INIT).finalize().to_string();
        let initramfs = self.get_or_make("initramfs", digest.as_bytes(), |made| {
            write_initramfs(&folder.join("boot"), &made.join("cpio"))
        })?;
        Ok(Kernel { image: folder.join("vmlinux"), initramfs: initramfs.join("cpio"), modules, digest })
    }
}

pub fn inputs(package: Option<&Path>) -> Result<Vec<u8>> {
    let read = |path: &Path| {
        fs::read(path)
            .map_err(|error| Error::Unsupported(format!("node.kernel: {}: {error}", path.display())))
    };
    Ok([RECIPE.as_bytes(), &package.map(read).transpose()?.unwrap_or_default()].concat())
}

/// The offsets are those of Linux's x86 boot protocol. The payload ends with its own unpacked size.
fn extract_elf(bz_image: &[u8]) -> Result<Vec<u8>> {
    let word = |at: usize| Some(u32::from_le_bytes(*bz_image.get(at..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(*bz_image.get(0x1f1)?) + 1) * 512 + word(0x248)?;
        bz_image.get(start..start + word(0x24c)?.checked_sub(4)?)
    };
    let elf = payload().and_then(|payload| zstd::decode_all(payload).ok());
    elf.ok_or_else(|| Error::Unsupported("the kernel must be an x86-64 bzImage compressed with zstd".into()))
}

fn write_initramfs(modules: &Path, path: &Path) -> Result<()> {
    const FILE: u32 = 0o100_755;
    const DIRECTORY: u32 = 0o040_755;
    let mut entries = vec![
        (NewcBuilder::new("init").mode(FILE), GUEST_INIT.to_vec()),
        (NewcBuilder::new("modules").mode(DIRECTORY), Vec::new()),
    ];
    for module in fs::read_dir(modules)? {
        let module = module?;
        entries.push((
            NewcBuilder::new(&format!("modules/{}", module.file_name().display())).mode(FILE),
            fs::read(module.path())?,
        ));
    }
    cpio::write_cpio(
        entries.into_iter().map(|(entry, content)| (entry, Cursor::new(content))),
        File::create(path)?,
    )?;
    Ok(())
}
