//! What a server offers, what has been accepted of that, and the terms that its tools are registered on.

use crate::{
    Result,
    catalog::ToolServerRow,
    service::{
        check,
        json::{from_json, to_json},
    },
};
use coppice_policy::{Effect, ToolPattern, ToolTerms};
use coppice_proto::api;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// All that a caller is shown of a tool.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    #[serde(default)]
    pub description: String,
    #[serde(rename = "inputSchema")]
    pub input_schema: Value,
}

impl Definition {
    pub fn check_arguments<'a>(&self, tool: &str, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
        let listed = self.input_schema["properties"].as_object();
        match names.find(|name| listed.is_some_and(|listed| !listed.contains_key(*name))) {
            Some(name) => {
                Err(check::invalid(format!("the tool {tool} has no argument {}", check::quoted(name))))
            }
            None => Ok(()),
        }
    }
}

/// By the server's own name for each.
pub type Offer = BTreeMap<String, Definition>;

/// Leaves out any whose name a grant could not spell.
pub fn offer_of(tools: Vec<rmcp::model::Tool>) -> Offer {
    let named = tools.into_iter().filter(|it| it.name.len() <= 128 && ToolPattern::is_name(&it.name));
    let define = |tool: rmcp::model::Tool| {
        let mut input_schema = Value::Object((*tool.input_schema).clone());
        input_schema.sort_all_objects();
        (
            tool.name.into(),
            Definition { description: tool.description.unwrap_or_default().into(), input_schema },
        )
    };
    named.map(define).collect()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Accepted {
    pub version: u64,
    pub definition: Definition,
}

#[derive(Clone)]
pub struct Server {
    pub row: ToolServerRow,
    pub spec: api::ToolServerSpec,
    pub accepted: BTreeMap<String, Accepted>,
    pub offered: Offer,
}

impl From<ToolServerRow> for Server {
    fn from(row: ToolServerRow) -> Server {
        Server {
            spec: from_json(&row.spec),
            accepted: from_json(&row.accepted),
            offered: from_json(&row.offered),
            row,
        }
    }
}

impl Server {
    pub fn to_row(&self) -> ToolServerRow {
        ToolServerRow {
            spec: to_json(&self.spec),
            accepted: to_json(&self.accepted),
            offered: to_json(&self.offered),
            ..self.row.clone()
        }
    }

    pub fn is_own(&self) -> bool {
        self.row.name == super::OWN_SERVER
    }

    pub fn serves(&self, holder: &str) -> bool {
        !self.is_own() || crate::is_agent(holder)
    }

    pub fn full_name(&self, tool: &str) -> String {
        format!("{}.{tool}", self.row.name)
    }

    pub fn terms(&self, tool: &str) -> Result<ToolTerms> {
        let Some(terms) = self.spec.tools.get(tool) else { return Ok(ToolTerms::default()) };
        let malformed = |why: &dyn std::fmt::Display| {
            check::invalid(format!("the terms of {}: {why}", check::quoted(tool)))
        };
        let terms: ToolTerms =
            serde_json::to_value(terms).and_then(serde_json::from_value).map_err(|why| malformed(&why))?;
        terms.check().map(|()| terms).map_err(|why| malformed(&why))
    }

    /// A misspelt name would leave a tool without the terms that were meant for it.
    pub fn check_terms(&self) -> Result<()> {
        let known = |tool: &str| {
            self.offered.get(tool).ok_or_else(|| {
                let offered = Vec::from_iter(self.offered.keys().map(String::as_str)).join(", ");
                check::invalid(format!(
                    "the server has no tool {}; it offers {offered:.500}",
                    check::quoted(tool)
                ))
            })
        };
        for tool in self.spec.tools.keys() {
            let terms = self.terms(tool)?;
            known(tool)?.check_arguments(tool, terms.arguments())?;
            terms.compensation.iter().try_for_each(|step| known(&step.tool).map(drop))?;
            for step in terms.conditions().flat_map(|it| &it.call) {
                if known(&step.tool).and(self.terms(&step.tool))?.effect() != Effect::Read {
                    return Err(check::invalid(format!(
                        "a condition calls {}, so give that effect = \"read\"",
                        step.tool
                    )));
                }
            }
        }
        Ok(())
    }

    /// Of where it is, or how its machine is set up.
    pub fn digest_of_place(&self) -> String {
        let mut place = serde_json::json!([
            api::ToolServerSpec { tools: Default::default(), ..self.spec.clone() },
            self.row.template
        ]);
        place.sort_all_objects();
        blake3::hash(place.to_string().as_bytes()).to_hex()[..32].into()
    }

    pub fn is_held(&self) -> bool {
        self.accepted.iter().any(|(name, it)| self.offered.get(name) != Some(&it.definition))
    }

    pub fn digest_of_offer(&self) -> String {
        blake3::hash(to_json(&self.offered).as_bytes()).to_hex()[..32].into()
    }

    pub fn accept(&mut self) {
        let accept = |(name, definition): (&String, &Definition)| {
            let version =
                self.accepted.get(name).map_or(1, |it| it.version + u64::from(it.definition != *definition));
            (name.clone(), Accepted { version, definition: definition.clone() })
        };
        self.accepted = self.offered.iter().map(accept).collect();
    }

    pub fn tools(&self) -> impl Iterator<Item = api::Tool> {
        self.accepted.iter().map(|(name, it)| api::Tool {
            name: self.full_name(name),
            version: it.version,
            description: it.definition.description.clone(),
            input_schema: Some(it.definition.input_schema.to_string()),
            effect: self.terms(name).unwrap_or_default().effect().name().into(),
        })
    }

    pub fn describe(self) -> api::ToolServer {
        let change = |name: &String| {
            let [accepted, offered] =
                [self.accepted.get(name).map(|it| &it.definition), self.offered.get(name)];
            (accepted != offered).then(|| api::ToolChange {
                tool: name.clone(),
                accepted: accepted.map(to_json),
                offered: offered.map(to_json),
            })
        };
        let changes = Vec::from_iter(
            BTreeSet::from_iter(self.accepted.keys().chain(self.offered.keys()))
                .into_iter()
                .filter_map(change),
        );
        api::ToolServer {
            state: if self.is_held() { "held" } else { "ready" }.into(),
            tools: self.tools().collect(),
            offer: (!changes.is_empty()).then(|| self.digest_of_offer()),
            changes,
            sandbox: self.row.process.as_ref().and_then(|it| Some(it.split_once('/')?.0.into())),
            problem: None,
            name: self.row.name,
            spec: Some(self.spec),
        }
    }
}
