// The frame around every page, and which page an address shows.

import type { FunctionComponent, VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { SignedIn, useMay } from "./api/caller";
import { useGet } from "./api/live";
import { credential, session, signOut } from "./api/session";
import type { ApprovalList, Caller } from "./api/types";
import { AgentPage } from "./pages/agent";
import { Agents } from "./pages/agents";
import { ApprovalPage, Approvals } from "./pages/approvals";
import { Audit, Why } from "./pages/audit";
import { Keys } from "./pages/keys";
import { Nodes } from "./pages/nodes";
import { Quotas } from "./pages/quotas";
import { SandboxPage } from "./pages/sandbox";
import { Sandboxes } from "./pages/sandboxes";
import { Secrets } from "./pages/secrets";
import { SignIn } from "./pages/sign-in";
import { BuildPage, Templates } from "./pages/templates";
import { Usage } from "./pages/usage";
import { href, useRoute, type Route } from "./route";
import { Empty, Loaded, Page } from "./ui/page";
import { Theme } from "./ui/theme";

interface Section {
  name: string;
  title: string;
  list: FunctionComponent<Route>;
  item?: FunctionComponent<Route & { id: string }>;
  needs?: "administer" | "operate";
}

const SECTIONS: Section[] = [
  { name: "sandboxes", title: "Sandboxes", list: Sandboxes, item: SandboxPage },
  { name: "approvals", title: "Approvals", list: Approvals, item: ApprovalPage },
  { name: "agents", title: "Agents", list: Agents, item: AgentPage },
  { name: "audit", title: "Audit log", list: Audit, item: Why },
  { name: "usage", title: "Usage", list: Usage },
  { name: "templates", title: "Templates", list: Templates, item: BuildPage },
  { name: "secrets", title: "Secrets", list: Secrets },
  { name: "keys", title: "Keys", list: Keys, needs: "administer" },
  { name: "quotas", title: "Quotas", list: Quotas },
  { name: "nodes", title: "Nodes", list: Nodes, needs: "operate" },
];

function Waiting(): VNode | null {
  const { data } = useGet<ApprovalList>("/approvals", { page_size: 99 });
  if (!data?.approvals.length) return null;
  return <span class="badge warn">{`${data.approvals.length}${data.next_page_token ? "+" : ""}`}</span>;
}

function Frame({ caller }: { caller: Caller }): VNode {
  const [route, main] = [useRoute(), useRef<HTMLElement>(null)];
  const may = { administer: useMay("administer"), operate: useMay("operate") };
  const [name = caller.key?.role === "approver" ? "approvals" : "sandboxes", id] = route.parts;
  const section = SECTIONS.find((it) => it.name === name);
  // As after a load, the keyboard and a screen reader start at the new page.
  useEffect(() => {
    main.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [name, id]);
  return (
    <div class="frame">
      <header>
        <button class="skip" onClick={() => main.current?.focus()}>
          Skip to the page
        </button>
        <a class="brand" href="#/">
          <img src="icon.svg" alt="" /> Coppice
        </a>
        <nav aria-label="Sections">
          {SECTIONS.filter((it) => !it.needs || may[it.needs]).map((it) => (
            <a href={href([it.name])} aria-current={it === section && "page"}>
              {it.title} {it.name === "approvals" && <Waiting />}
            </a>
          ))}
        </nav>
        <div class="account">
          <span class="dim">{`${caller.key?.team} · ${caller.key?.role}`}</span>
          <Theme />
          <button onClick={() => signOut()}>Sign out</button>
        </div>
      </header>
      <main ref={main} tabIndex={-1} key={`${name}/${id}`}>
        {section?.item && id ? (
          <section.item {...route} id={id} />
        ) : section ? (
          <section.list {...route} />
        ) : (
          <Page title="Not found">
            <Empty>The console has no such page.</Empty>
          </Page>
        )}
      </main>
    </div>
  );
}

function Console(): VNode {
  const live = useGet<Caller>("/me", {}, 0);
  if (!live.data) {
    return (
      <main class="alone">
        <Loaded live={live}>{() => null}</Loaded>
        {live.error && <button onClick={() => signOut()}>Sign out</button>}
      </main>
    );
  }
  return (
    <SignedIn.Provider value={live.data}>
      <Frame caller={live.data} />
    </SignedIn.Provider>
  );
}

export function App(): VNode {
  const [, setChanges] = useState(0);
  const reason = useRef<string>();
  useEffect(() => {
    session.addEventListener("change", (event) => {
      reason.current = (event as CustomEvent<string | undefined>).detail;
      setChanges((it) => it + 1);
    });
  }, []);
  return credential() ? <Console /> : <SignIn reason={reason.current} />;
}
