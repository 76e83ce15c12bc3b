// The data that `render/payload/` makes, and what the front end needs from its host.

/** A source's index, and a line in it. */
export type Place = [number, number];
/** Positions in the forward order, end excluded. */
export type Span = [number, number];
export type Scope = "path" | "all";

export interface Summary {
  headline: string;
  boxes: number;
  memory: string;
  findings: Finding[];
  sources: SourceName[];
  notes: string[];
}

export interface SourceName {
  label: string;
  cell: boolean;
  cellId: string | null;
  library: boolean;
}

export interface Finding {
  severity: "error" | "latent";
  lead: string;
  message: string;
  chip: string;
  variable: string | null;
  tensor: string;
  reasons: string[];
  notes: string[];
  advice: string;
  labels: Label[];
  timeline: Moment[];
  loop: LoopRow[];
  fixes: Fix[];
}

export interface Label {
  role: string;
  number: number | null;
  message: string;
  place: Place;
  columns: [number | null, number | null];
  stack: Frame[];
}

export interface Frame {
  where: string;
  code: string;
  library: boolean;
  place: Place | null;
}

export interface Moment {
  role: string;
  number: number | null;
  text: string;
  version: number | null;
  place: Place | null;
}

/** A forward, a backward or a step on the way to the fault. */
export interface LoopRow {
  role: string;
  word: string;
  text: string;
  place: Place | null;
}

export interface Fix {
  title: string;
  scope: "local" | "structural";
  explanation: string;
  example: string;
  verdict: "not-run" | "verified" | "failed";
  reason: string;
  changes: Change[];
}

export interface Change {
  source: number;
  /** The diff, in stretches that lie apart. */
  hunks: [sign: string, line: number, text: string][][];
  copy: string;
  /** The whole cell with the edits made. Null for a file. */
  repaired: string | null;
}

export interface SceneRequest {
  finding: number;
  scope: Scope;
  opened: Span[];
}

export interface Scene extends SceneRequest {
  svg: string;
  dot: string;
  /** In the order of the picture's `.node` elements. */
  nodes: GraphNode[];
  problem: string | null;
}

export interface GraphNode {
  span: Span;
  folded: boolean;
  title: string;
  place: Place | null;
  lines: Place[];
  callers: Place[];
  steps: number[];
  facts: [name: string, value: string][];
  saved: { name: string; about: string; state: string }[];
}

export interface Listing {
  lines: [style: string, text: string][][];
  /** A cell's text as it was checked. Null for a file. */
  text: string | null;
  memory: Record<string, [size: string, shade: number] | undefined>;
}

export interface Entry {
  title: string;
  module: string;
  hidden: string;
  place: Place | null;
  position: number;
  onPath: boolean;
  count: number;
}

export interface Opening {
  summary: Summary;
  scene: Scene;
  pictureStyle: string;
}

/** A kernel, or the data inside an exported page. A rejection's message is for the user. */
export interface Backend {
  live: boolean;
  scene(request: SceneRequest): Promise<Scene>;
  listing(source: number): Promise<Listing>;
  index(): Promise<Entry[]>;
  packedJson(): Promise<string>;
  verify?(): Promise<Summary>;
}

export interface PageData extends Opening {
  packedScenes: string;
  listings: Listing[];
  index: Entry[];
  packedJson: string;
  mostFolds: number;
}

export interface WidgetData extends Opening {
  listings: Record<string, Listing | undefined>;
  staticClass: string;
}

export interface Reply {
  id: string;
  result?: unknown;
  error?: string;
}

/** The part of anywidget's model that is used. */
export interface Model {
  get(name: "opening"): WidgetData;
  send(content: object): void;
  on(event: "msg:custom", callback: (reply: Reply) => void): void;
  off(event: "msg:custom", callback: (reply: Reply) => void): void;
}

/** The part of CodeMirror's EditorView that is used. */
export interface Editor {
  state: {
    doc: {
      lines: number;
      toString(): string;
      line(number: number): { from: number; text: string };
    };
  };
  dispatch(transaction: object): void;
  focus(): void;
  plugins?: { value?: { _ytext?: { parent?: { get?(key: "id"): string } } } }[];
  dom: HTMLElement;
}
