//! The names of objects.

use super::layer::LayerName;
use crate::{Key, objects::UPLOADS};
use coppice_proto::Id;

/// Says which installation the store belongs to.
pub const OWNER: &str = "owner";
/// Says which cluster's catalog uses it. A restored catalog has the same owner, and is another.
pub const CATALOG: &str = "catalog";

pub fn manifest(key: &Key) -> String {
    format!("{}/snapshots/{}", key.scope, key.id)
}

/// What the store can hold about one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Layer,
    /// Where its chunks went when it was repacked.
    Forward,
    /// Marks it as damaged, so that nothing is deduplicated against it.
    Quarantine,
    /// Marks it as one that collection may delete at any moment, to the same end.
    Condemnation,
}

impl Part {
    fn folder(self) -> &'static str {
        match self {
            Part::Layer => "layers",
            Part::Forward => "moved",
            Part::Quarantine => "damaged",
            Part::Condemnation => "condemned",
        }
    }

    pub fn name(self, scope: &str, layer: &LayerName) -> String {
        format!("{scope}/{}/{}", self.folder(), hex::encode(layer))
    }
}

pub enum Name {
    Manifest(Key),
    OfLayer(Id, Part, LayerName),
}

/// `None` for what is not ours, which is left alone.
pub fn parse(name: &str) -> Option<Name> {
    let (scope, rest) = name.split_once('/').filter(|_| !name.starts_with(UPLOADS))?;
    let (scope, (folder, last)) = (scope.parse().ok()?, rest.split_once('/')?);
    if folder == "snapshots" {
        return Some(Name::Manifest(Key { scope, id: last.parse().ok()? }));
    }
    let part = [Part::Layer, Part::Forward, Part::Quarantine, Part::Condemnation]
        .into_iter()
        .find(|part| part.folder() == folder)?;
    Some(Name::OfLayer(scope, part, hex::FromHex::from_hex(last).ok()?))
}
