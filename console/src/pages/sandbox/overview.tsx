// What a sandbox is, what it uses and what it may do.

import type { VNode } from "preact";
import { path } from "../../api/client";
import { useGet } from "../../api/live";
import type { Metrics, Sample, Sandbox } from "../../api/types";
import { json, pairs, plural, relative, size } from "../../text";
import { Budgets } from "../../ui/budget";
import { Empty, Loaded, Section } from "../../ui/page";
import { Block, Facts, Id, Tags, Time } from "../../ui/values";

const [WIDTH, HEIGHT] = [300, 80];
/** A graph spans at least this, so that its first samples are not stretched over it. */
const LEAST_MS = 60_000;

interface GraphProps {
  title: string;
  samples: Sample[];
  /** What is used, and the most that can be. */
  read: (it: Sample) => [number, number];
  show: (used: number, most: number) => string;
}

function Graph({ title, samples, read, show }: GraphProps): VNode | null {
  const [first, last] = [samples[0], samples.at(-1)];
  if (!first || !last) return null;
  const end = Date.parse(last.time);
  const span = Math.max(end - Date.parse(first.time), LEAST_MS);
  const x = (it: Sample) => Math.min(WIDTH * (1 - (end - Date.parse(it.time)) / span), WIDTH - 2).toFixed(1);
  const y = (it: Sample) => (HEIGHT - (HEIGHT - 2) * Math.min(read(it)[0] / (read(it)[1] || 1), 1) - 1).toFixed(1);
  const line = `M${samples.map((it) => `${x(it)},${y(it)}`).join("L")}H${WIDTH}`;
  return (
    <figure class="graph">
      <figcaption>
        <span>{title}</span> <strong>{show(...read(last))}</strong>
      </figcaption>
      <svg viewBox={`0 0 ${WIDTH} ${HEIGHT}`} preserveAspectRatio="none" role="img" aria-label={`${title} over time`}>
        <path class="area" d={`${line}V${HEIGHT}H${x(first)}Z`} />
        <path class="line" d={line} />
      </svg>
      <div class="dim">
        <span>{relative(new Date(Date.now() - span).toISOString())}</span> <span>now</span>
      </div>
    </figure>
  );
}

const share = (used: number, most: number): string => `${size(used)} of ${size(most)}`;

const Graphs = ({ of }: { of: Sandbox }): VNode => (
  <Loaded live={useGet<Metrics>(path`/sandboxes/${of.id}/metrics`)}>
    {({ samples }) =>
      samples.length ? (
        <div class="graphs">
          <Graph
            title="CPU"
            samples={samples}
            read={(it) => [it.cpu_percent, 100]}
            show={(it) => `${Math.round(it)}%`}
          />
          <Graph title="Memory" samples={samples} read={(it) => [it.memory_used_bytes, it.memory_bytes]} show={share} />
          <Graph title="Disk" samples={samples} read={(it) => [it.disk_used_bytes, it.disk_bytes]} show={share} />
        </div>
      ) : (
        <Empty>{`It is ${of.activity ?? of.state}, so it gives no samples.`}</Empty>
      )
    }
  </Loaded>
);

const tags = (all: string[]): VNode | false => all.length > 0 && <Tags of={all} />;

export const Overview = ({ of: it }: { of: Sandbox }): VNode => (
  <>
    <Graphs of={it} key={it.state} />
    <div class="columns">
      <Section title="Details">
        <Facts
          of={{
            Id: <code>{it.id}</code>,
            Template: it.template,
            Shape: `${plural(it.cpus, "CPU")}, ${size(it.memory_bytes)} of memory, ${size(it.disk_bytes)} of disk`,
            Node: it.node,
            Created: <Time at={it.created_at} isExact />,
            [it.on_expiry === "delete" ? "Is removed" : "Pauses"]: it.expires_at && <Time at={it.expires_at} />,
            Generation: it.generation,
            "Delegated from": it.parent && <Id of={it.parent} />,
            Labels: tags(pairs(it.labels)),
            History: tags(it.history),
            Volumes: tags(it.volumes.map((mount) => `${mount.volume} at ${mount.path}`)),
            "Public ports": it.traffic?.public ? "all" : it.public_ports.join(", "),
          }}
        />
      </Section>
      <div>
        <Section title="Grant">
          {json(it.grant) === "{}" ? <Empty>Nothing may leave it.</Empty> : <Block>{json(it.grant)}</Block>}
        </Section>
        <Section title="Budget">
          <Budgets of={it.id} />
        </Section>
      </div>
    </div>
  </>
);
