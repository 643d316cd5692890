//! Filesystem images of bytes that do not compress.

use coppice_images::Cache;
use coppice_tests::Dice;
use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

pub const LARGE: u64 = 2 << 30;
/// With the base template's own files, this fills the large image.
pub const NOISE_MIB: u64 = 1600;

fn write_noise(path: &Path, seed: usize, length: u64) {
    let noise = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    io::copy(
        &mut noise.take(length),
        &mut io::BufWriter::with_capacity(1 << 20, File::create(path).unwrap()),
    )
    .unwrap();
}

fn tool(line: &str, paths: &[&Path]) {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    coppice_tests::run(command.args(words).args(paths), b"").ok();
}

/// Makes `folder` an artefact cache whose `base` is 2 GiB, nearly all of it in `/noise`.
pub fn cache_with_large_base(folder: &Path) {
    let own =
        env::var_os("XDG_CACHE_HOME").map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let (own, cache) = (Cache::at(own.join("coppice")), folder.join("coppice"));
    let (base, kernel) =
        (own.stock(&coppice_images::stock::BASE).unwrap().path, own.kernel(None).unwrap().image);
    let (disk, kernel) =
        (cache.join(base.parent().unwrap().file_name().unwrap()).join("disk.ext4"), kernel.parent().unwrap());
    fs::create_dir_all(disk.parent().unwrap()).unwrap();
    symlink(kernel, cache.join(kernel.file_name().unwrap())).unwrap();
    fs::copy(base, &disk).unwrap();
    fs::write(disk.with_extension("digest"), "large").unwrap();
    File::options().write(true).open(&disk).unwrap().set_len(LARGE).unwrap();
    tool("resize2fs -f", &[&disk]);
    write_noise(&folder.join("noise"), 0, NOISE_MIB << 20);
    let mut debugfs = Command::new("debugfs");
    coppice_tests::run(debugfs.current_dir(folder).args(["-w", "-R", "write noise noise"]).arg(disk), b"")
        .ok();
    fs::remove_file(folder.join("noise")).unwrap();
}

/// Two images, each built by itself from about 256 MiB of files whose sizes spread evenly over the
/// powers of two from 512 bytes to `largest`. In the second, files with a tenth of the bytes are new,
/// and all have other names and directories. Also returns the share of bytes that are common.
pub fn related_pair(folder: &Path, largest: u32) -> ([File; 2], f64) {
    let (mut dice, mut total, mut new) = (Dice::new(50), 0, 0);
    let trees = ["first", "second"].map(|name| folder.join(format!("{name}{largest}")));
    for seed in 1.. {
        let power = 1 << (9 + dice.below(largest.ilog2() as usize - 9));
        let length = (power + dice.below(power)) as u64;
        let is_new = new * 10 < total;
        (total, new) = (total + length, new + if is_new { length } else { 0 });
        for (tree, seed) in trees.iter().zip([seed, if is_new { !seed } else { seed }]) {
            let directory = tree.join(dice.below(100).to_string());
            fs::create_dir_all(&directory).unwrap();
            write_noise(&directory.join(format!("{}-{seed}", dice.below(1000))), seed, length);
        }
        if total >= 256 << 20 {
            break;
        }
    }
    let images = trees.map(|tree| {
        let image = tree.with_extension("ext4");
        File::create(&image).unwrap().set_len(512 << 20).unwrap();
        tool("mke2fs -q -t ext4 -b 4096 -i 8192 -d", &[&tree, &image]);
        File::open(image).unwrap()
    });
    (images, 1.0 - new as f64 / total as f64)
}
