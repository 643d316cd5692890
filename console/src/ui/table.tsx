// A table of any length. It draws one page of rows at a time.

import type { ComponentChildren, VNode } from "preact";
import { useMemo, useState } from "preact/hooks";
import { count } from "../text";
import { Empty } from "./page";

const PAGE = 100;

export interface Column<T> {
  title: string;
  cell: (row: T) => ComponentChildren;
  /** With it, the rows can be sorted by this column. */
  order?: (row: T) => string | number;
  /** A narrow screen leaves it out. */
  isMinor?: boolean;
}

interface Props<T> {
  rows: T[];
  columns: Column<T>[];
  id: (row: T) => string;
  empty: ComponentChildren;
}

export function Table<T>({ rows, columns, id, empty }: Props<T>): VNode {
  const [wanted, setPage] = useState(0);
  const [sort, setSort] = useState({ title: "", sign: 1 });
  const sorted = useMemo(() => {
    const order = columns.find((it) => it.title === sort.title)?.order;
    return order
      ? rows.toSorted((a, b) => sort.sign * (Number(order(a) > order(b)) - Number(order(a) < order(b))))
      : rows;
  }, [rows, sort]);
  if (!rows.length) return <Empty>{empty}</Empty>;
  const last = Math.ceil(rows.length / PAGE) - 1;
  const page = Math.min(wanted, last);
  const shown = sorted.slice(page * PAGE, (page + 1) * PAGE);
  const sortBy = (title: string) => {
    setSort({ title, sign: sort.title === title ? -sort.sign : 1 });
    setPage(0);
  };
  return (
    <>
      <div class="table">
        <table>
          <thead>
            <tr>
              {columns.map(({ title, order, isMinor }) => (
                <th
                  class={isMinor ? "minor" : undefined}
                  aria-sort={title && title === sort.title ? (sort.sign > 0 ? "ascending" : "descending") : undefined}
                >
                  {order ? <button onClick={() => sortBy(title)}>{title}</button> : title}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {shown.map((row) => (
              <tr key={id(row)}>
                {columns.map((it) => (
                  <td class={it.isMinor ? "minor" : undefined}>{it.cell(row)}</td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {last > 0 && (
        <div class="pager">
          <span class="dim">{`${count(page * PAGE + 1)} to ${count(page * PAGE + shown.length)} of ${count(rows.length)}`}</span>
          <button disabled={page === 0} onClick={() => setPage(page - 1)}>
            Previous
          </button>
          <button disabled={page === last} onClick={() => setPage(page + 1)}>
            Next
          </button>
        </div>
      )}
    </>
  );
}
