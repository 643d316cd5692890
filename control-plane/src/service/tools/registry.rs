//! Registering tool servers, and accepting what they offer.

use super::{OWN_SERVER, local::template_of, offer::Server, own, remote};
use crate::{
    Result, Service,
    catalog::ToolServerRow,
    service::{Caller, access::Role, check, json::to_json},
};
use coppice_policy::Grant;
use coppice_proto::{Code, Fault, api};

const MAX_NAME: usize = 48;
const MAX_SERVERS: usize = 100;
const MAX_SPEC: usize = 1 << 20;

fn failed(why: String) -> Fault {
    Code::ToolServerFailed.because(format!("the tool server cannot be asked what it offers: {why}"))
}

impl Service {
    pub(super) async fn tool_server(&self, team: &str, name: &str) -> Result<Option<Server>> {
        let found = if check::is_name(name) { self.catalog.tool_server(team, name).await? } else { None };
        Ok(found.map(Into::into))
    }

    /// Any that a grant can name, which the agents' own is too.
    pub(super) async fn server_of_calls(&self, team: &str, name: &str) -> Result<Option<Server>> {
        if name == OWN_SERVER { Ok(Some(own::SERVER.clone())) } else { self.tool_server(team, name).await }
    }
}

impl Caller {
    async fn tool_server(&self, name: &str) -> Result<Server> {
        self.call.describe(name);
        self.service.tool_server(&self.team, name).await?.ok_or_else(|| {
            Code::ToolServerNotFound.because(format!(
                "no tool server {}; `coppice tool ls --servers` lists them",
                check::quoted(name)
            ))
        })
    }

    /// A misspelt name would leave a tool without the denial or approval that was meant for it.
    pub(in crate::service) async fn check_tools_of(&self, grant: &Grant) -> Result<()> {
        let approved = grant.allow_tools.iter().filter(|rule| rule.demands.approval);
        for rule in Vec::from_iter(grant.deny_tools.iter().chain(&grant.require_tools).chain(approved)) {
            let name = rule.tool.to_string();
            let Some((server, tool)) = name.split_once('.').filter(|_| !name.ends_with('*')) else {
                continue;
            };
            let Some(server) = self.service.server_of_calls(&self.team, server).await? else { continue };
            let known = server.accepted.get(tool).map(|it| &it.definition).or(server.offered.get(tool));
            let missing =
                || format!("the grant names {name}, which that server lacks; see `coppice tool ls`");
            known
                .ok_or_else(|| Code::InvalidGrant.because(missing()))?
                .check_arguments(&name, rule.args.keys())?;
        }
        Ok(())
    }

    /// For a manifest, whose servers are registered by the time that its grant is issued.
    pub(in crate::service) async fn check_all_tools_of(&self, grant: &Grant) -> Result<()> {
        for rule in
            Vec::from_iter(grant.deny_tools.iter().chain(&grant.require_tools).chain(&grant.allow_tools))
        {
            let name = rule.tool.to_string();
            let Some((server, tool)) = name.split_once('.') else { continue };
            let why = match self.service.server_of_calls(&self.team, server).await? {
                None => "and no such server is registered; give it under [connections]",
                Some(it)
                    if tool.ends_with('*')
                        || it.accepted.contains_key(tool)
                        || it.offered.contains_key(tool) =>
                {
                    continue;
                }
                Some(_) => "which that server lacks; see `coppice tool ls`",
            };
            return Err(Code::InvalidGrant.because(format!("the grant names {name}, {why}")));
        }
        Ok(())
    }

    /// A URL or an environment can hold a credential.
    fn shown(&self, server: Server) -> api::ToolServer {
        let server = server.describe();
        api::ToolServer { spec: server.spec.filter(|_| self.access.role == Role::Admin), ..server }
    }

    async fn check_spec(&self, spec: &api::ToolServerSpec) -> Result<()> {
        check::within("the size of the settings", to_json(spec).len(), 0..=MAX_SPEC)?;
        let of_machine =
            api::ToolServerSpec { url: None, secret: None, tools: Default::default(), ..spec.clone() };
        match &spec.url {
            Some(_) if of_machine != Default::default() => {
                Err(check::invalid("a server with a URL has no command, and no machine to set up"))
            }
            Some(url) => {
                let reach = remote::reach(url, spec.secret.clone());
                let (_, grant) = reach.ok_or_else(|| {
                    check::invalid("the URL must be http:// or https://, with no user or password")
                })?;
                self.check_secrets_of(&grant).await
            }
            None if spec.command.is_empty() => Err(check::invalid("give a `url` or a `command`")),
            None if spec.secret.is_some() => {
                Err(check::invalid("a local server gets secrets through its `grant`"))
            }
            None => {
                let grant = spec.grant.as_deref().map(serde_json::from_str::<api::Grant>).transpose();
                let grant = grant
                    .map_err(|why| Code::InvalidGrant.because(format!("the grant is malformed: {why}")))?;
                check::argv(&spec.command).and(self.issue_grant(grant.unwrap_or_default()).await.map(drop))
            }
        }
    }

    pub async fn set_tool_server(self, request: api::SetToolServerRequest) -> Result<api::ToolServer> {
        self.need(Role::Admin).and(self.need_no_ceiling())?;
        let (name, spec) = (request.name, request.spec.ok_or_else(|| check::invalid("give a `spec`"))?);
        if !check::is_name(&name) || name.contains('.') || name.len() > MAX_NAME {
            return Err(check::invalid(format!(
                "a tool server's name is 1 to {MAX_NAME} letters, digits, dashes and underscores"
            )));
        }
        if name == OWN_SERVER {
            return Err(check::invalid(format!("the name {name} is that of the agents' own tools")));
        }
        self.call.describe(&name);
        self.check_spec(&spec).await?;
        self.service.clone().change(self.register(name, spec)).await
    }

    /// For a manifest's connection. It never changes a server, since the whole team may be using that.
    pub(in crate::service) async fn connect(&self, name: &str, spec: api::ToolServerSpec) -> Result<()> {
        let why = match (self.service.tool_server(&self.team, name).await?, spec == Default::default()) {
            (None, false) => {
                let request = api::SetToolServerRequest { name: name.into(), spec: Some(spec) };
                return self.clone().set_tool_server(request).await.map(drop);
            }
            (None, true) => "is not registered; give it a `url` or a `command`, or use `coppice tool add`",
            (Some(known), false) if known.spec != spec => {
                "is registered with other settings; leave them out here, or change them with `coppice tool add`"
            }
            _ => return Ok(()),
        };
        Err(check::invalid(format!("the connection {} {why}", check::quoted(name))))
    }

    /// Only the first time is what it offers accepted unseen.
    async fn register(self, name: String, spec: api::ToolServerSpec) -> Result<api::ToolServer> {
        let service = &self.service;
        let _alone = service.lock(format!("tool server {} {name}", self.team)).await?;
        let known = service.tool_server(&self.team, &name).await?;
        if known.is_none() && service.catalog.tool_servers(&self.team).await?.len() >= MAX_SERVERS {
            return Err(check::invalid(format!("a team has at most {MAX_SERVERS} tool servers")));
        }
        let blank = ToolServerRow { team: self.team.clone(), name, ..Default::default() };
        let mut server = Server { spec, ..known.clone().unwrap_or_else(|| blank.into()) };
        // So that an offer which is seen under the new settings is not noted under the old.
        server.row.spec = to_json(&server.spec);
        server.spec.tools.keys().try_for_each(|tool| server.terms(tool).map(drop))?;
        server.row.template = template_of(&self, &server).await?;
        let has_moved =
            known.as_ref().is_none_or(|known| known.digest_of_place() != server.digest_of_place());
        if has_moved {
            service.delete_machine(&server).await?;
            server.row.process = None;
        }
        let opened = service.open_session(&mut server).await.map_err(failed);
        if let Err(fault) = opened.and_then(|_| server.check_terms()) {
            if has_moved {
                service.delete_machine(&server).await?;
            }
            return Err(fault);
        }
        if known.is_none() {
            server.accept();
        }
        service.catalog.put_tool_server(&server.to_row()).await.map(|()| server.describe())
    }

    pub async fn list_tool_servers(self, _: api::Empty) -> Result<api::ToolServerList> {
        let rows = self.service.catalog.tool_servers(&self.team).await?;
        Ok(api::ToolServerList { servers: rows.into_iter().map(|row| self.shown(row.into())).collect() })
    }

    /// For an admin, the server is asked what it offers now.
    pub async fn get_tool_server(self, request: api::ToolServerRef) -> Result<api::ToolServer> {
        let (mut server, mut problem) = (self.tool_server(&request.name).await?, None);
        if self.access.role == Role::Admin {
            problem = self.service.open_session(&mut server).await.err();
        }
        Ok(api::ToolServer { problem, ..self.shown(server) })
    }

    pub async fn accept_tool_server(self, request: api::AcceptToolServerRequest) -> Result<api::ToolServer> {
        self.need(Role::Admin).and(self.need_no_ceiling())?;
        let name = self.tool_server(&request.name).await?.row.name;
        let _alone = self.service.lock(format!("tool server {} {name}", self.team)).await?;
        let mut server = self.tool_server(&name).await?;
        self.service.open_session(&mut server).await.map_err(failed)?;
        if request.offer.is_some_and(|seen| seen.trim() != server.digest_of_offer()) {
            return Err(
                Code::DigestMismatch.because("the server offers something else by now; inspect it again")
            );
        }
        self.call.describe(format_args!("{name}, offer {}", server.digest_of_offer()));
        server.accept();
        self.service.catalog.put_tool_server(&server.to_row()).await.map(|()| server.describe())
    }

    pub async fn delete_tool_server(self, request: api::ToolServerRef) -> Result<api::Empty> {
        self.need(Role::Admin).and(self.need_no_ceiling())?;
        let (server, service) = (self.tool_server(&request.name).await?, self.service.clone());
        let delete = async move {
            let _alone = service.lock(format!("tool server {} {}", server.row.team, server.row.name)).await?;
            service.catalog.delete_tool_server(&server.row.team, &server.row.name).await?;
            service.delete_machine(&server).await
        };
        self.service.change(delete).await.map(|()| api::Empty {})
    }
}
