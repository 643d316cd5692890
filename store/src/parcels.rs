//! Parcels: a team's bytes that are no snapshot. Each is written once, in parts, and is whole or absent.

use crate::{
    Error, Result, Store,
    format::{cipher::Cipher, envelope},
    objects::{self, Listed, Objects},
};
use bytes::{Bytes, BytesMut};
use coppice_proto::{Id, pager::Settings, store};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    sync::Arc,
};

const FOLDER: &str = "parcels/";
const PART: usize = 2 << 20;
const DELETES_AT_ONCE: usize = 16;
const DOWNLOADS: &str = "downloads";
const DOWNLOAD_SECONDS: i64 = 14 * 86_400;
/// For each team.
const DOWNLOAD_BYTES: u64 = 50 << 30;

#[derive(Clone)]
pub struct Parcels {
    objects: Arc<dyn Objects>,
    encrypt: bool,
    master_key: [u8; 32],
}

/// Where one parcel is, or is to be.
#[derive(Clone)]
pub struct Place {
    parcels: Parcels,
    team: String,
    pub object: String,
}

pub struct Parcel {
    pub label: Bytes,
    pub length: u64,
    pub body: BoxStream<'static, Result<Bytes>>,
}

/// A parcel that is being written.
pub struct Packer {
    place: Place,
    parcel: store::Parcel,
    buffer: BytesMut,
}

/// The team and owner of an object.
fn parse(object: &str) -> Option<(&str, &str)> {
    let (team, rest) = object.strip_prefix(FOLDER)?.split_once('/')?;
    Some((team, rest.split_once('-')?.0))
}

pub(crate) fn is_download(object: &str) -> bool {
    parse(object).is_some_and(|it| it.1 == DOWNLOADS)
}

impl Store {
    pub fn parcels(&self) -> Parcels {
        Parcels { objects: self.objects.clone(), encrypt: self.encrypt, master_key: self.master_key }
    }
}

impl Parcels {
    /// For a process that has no other use for the store.
    pub async fn connect(settings: &Settings) -> Result<Parcels> {
        Ok(Parcels {
            objects: objects::open(&settings.url, settings.endpoint.as_deref()).await?,
            encrypt: settings.encrypt,
            master_key: settings.master_key[..].try_into().map_err(io::Error::other)?,
        })
    }

    /// It is kept for as long as `owner`, which is an id. `name` can be any text.
    pub fn place(&self, team: &str, owner: &str, name: &str) -> Place {
        let name = hex::encode(&self.cipher(team, self.encrypt).name(name.as_bytes())[..20]);
        Place { parcels: self.clone(), team: team.into(), object: format!("{FOLDER}{team}/{owner}-{name}") }
    }

    /// It is kept for as long as it is among the team's newest.
    pub fn download(&self, team: &str, name: &str) -> Place {
        self.place(team, DOWNLOADS, name)
    }

    fn cipher(&self, team: &str, encrypted: bool) -> Cipher {
        Cipher::new(team, encrypted.then_some(&self.master_key))
    }

    pub async fn list(&self) -> Result<Vec<Listed>> {
        self.objects.list(FOLDER).await
    }

    /// `living` has the teams and owners, as read after the listing. Returns the bytes that each team has left.
    pub async fn sweep(
        &self,
        listed: Vec<Listed>,
        living: &HashSet<String>,
        now_seconds: i64,
    ) -> Result<HashMap<String, u64>> {
        let (doomed, sizes) = choose(listed, living, now_seconds, DOWNLOAD_BYTES);
        let remove = |objects: Vec<String>| async move {
            for object in objects {
                self.objects.delete(&object).await?;
            }
            Result::Ok(())
        };
        stream::iter(doomed)
            .map(remove)
            .buffer_unordered(DELETES_AT_ONCE)
            .try_collect::<()>()
            .await
            .map(|()| sizes)
    }
}

/// The objects of each parcel that goes, with its own first, and the bytes that each team keeps.
fn choose(
    listed: Vec<Listed>,
    living: &HashSet<String>,
    now: i64,
    download_bytes: u64,
) -> (Vec<Vec<String>>, HashMap<String, u64>) {
    let mut parcels = BTreeMap::<String, (i64, u64, Vec<String>)>::new();
    for Listed { name, size, modified } in listed {
        let (newest, bytes, objects) =
            parcels.entry(name.split('.').next().unwrap_or_default().into()).or_default();
        (*newest, *bytes) = (modified.max(*newest), *bytes + size);
        objects.push(name);
    }
    let mut parcels = Vec::from_iter(parcels);
    parcels.sort_by_key(|(_, it)| -it.0);
    let (mut doomed, mut sizes, mut downloaded) = (Vec::new(), HashMap::new(), HashMap::<&str, u64>::new());
    for (name, (modified, bytes, objects)) in &mut parcels {
        let Some((team, owner)) = parse(name) else { continue };
        let stays = if owner == DOWNLOADS {
            let total = downloaded.entry(team).or_default();
            *total += *bytes;
            *total <= download_bytes && now - *modified < DOWNLOAD_SECONDS && living.contains(team)
        } else {
            living.contains(owner)
        };
        if stays {
            *sizes.entry(team.into()).or_default() += *bytes;
        } else {
            objects.sort();
            doomed.push(std::mem::take(objects));
        }
    }
    (doomed, sizes)
}

impl Place {
    async fn read(&self, object: &str) -> Result<Option<store::Parcel>> {
        let Some(bytes) = self.parcels.objects.get(object, None).await? else { return Ok(None) };
        envelope::unwrap(envelope::PARCEL, object, &bytes, |it| self.parcels.cipher(&self.team, it)).map(Some)
    }

    async fn write(&self, object: &str, parcel: &store::Parcel) -> Result<()> {
        let Parcels { objects, encrypt, .. } = &self.parcels;
        let cipher = self.parcels.cipher(&self.team, *encrypt);
        objects.put(object, envelope::wrap(envelope::PARCEL, object, parcel, &cipher, *encrypt)?).await
    }

    fn part(&self, id: &str, number: u32) -> String {
        format!("{}.{id}.{number}", self.object)
    }

    pub async fn get(&self) -> Result<Option<Parcel>> {
        let Some(store::Parcel { data, label, length, parts_id, parts }) = self.read(&self.object).await?
        else {
            return Ok(None);
        };
        let place = self.clone();
        let read = move |number| {
            let (place, object) = (place.clone(), place.part(&parts_id, number));
            async move {
                Ok(place.read(&object).await?.ok_or_else(|| Error::damaged(&object, "is missing"))?.data)
            }
        };
        let body = stream::iter(0..parts).map(read).buffered(2).chain(stream::iter([Ok(data)])).boxed();
        Ok(Some(Parcel { label, length, body }))
    }

    /// Nothing that is there changes before [`Packer::finish`].
    pub fn pack(self) -> Packer {
        let parcel = store::Parcel { parts_id: Id::random("p").to_string(), ..Default::default() };
        Packer { place: self, parcel, buffer: BytesMut::new() }
    }
}

impl Packer {
    pub fn length(&self) -> u64 {
        self.parcel.length
    }

    /// If it is cancelled, the bytes count as added.
    pub async fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.buffer.extend_from_slice(bytes);
        self.parcel.length += bytes.len() as u64;
        while self.buffer.len() > PART {
            let part =
                store::Parcel { data: Bytes::copy_from_slice(&self.buffer[..PART]), ..Default::default() };
            self.place.write(&self.place.part(&self.parcel.parts_id, self.parcel.parts), &part).await?;
            self.buffer = self.buffer[PART..].into();
            self.parcel.parts += 1;
        }
        Ok(())
    }

    pub async fn finish(self, label: Bytes) -> Result<()> {
        self.place
            .write(&self.place.object, &store::Parcel { data: self.buffer.freeze(), label, ..self.parcel })
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downloads_go_by_age_and_size_and_the_rest_with_their_owner() {
        let (now, living) = (DOWNLOAD_SECONDS + 100, ["t", "u", "task"].map(String::from).into());
        let listed = [
            ("t/downloads-new", 6, now),
            ("t/downloads-over.p.0", 4, now - 1),
            ("t/downloads-over", 1, now - 1),
            ("u/downloads-old", 1, 0),
            ("u/downloads-own", 9, now),
            ("removed/downloads-any", 1, now),
            ("t/task-file", 50, 0),
            ("t/gone-file", 1, now),
        ];
        let listed =
            listed.map(|(name, size, modified)| Listed { name: format!("{FOLDER}{name}"), size, modified });
        let (doomed, sizes) = choose(listed.into(), &living, now, 10);
        assert_eq!(
            doomed.concat().join(" ").replace(FOLDER, ""),
            "removed/downloads-any t/gone-file t/downloads-over t/downloads-over.p.0 u/downloads-old"
        );
        assert_eq!(sizes, [("t".into(), 56), ("u".into(), 9)].into());
    }
}
