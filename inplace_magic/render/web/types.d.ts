// The data that `render/payload/` makes, and what the front end needs from its host.

/** A source's index, and a line in it. */
export type Place = [number, number];
/** Positions in the forward order, end excluded. */
export type Span = [number, number];
export type Scope = "path" | "all";

export interface Summary {
  headline: string;
  boxes: number;
  /** What the memory view counts, in words. */
  memory: string;
  findings: Finding[];
  sources: SourceName[];
  notes: string[];
  learning: { html: string; open: boolean };
}

export interface SourceName {
  label: string;
  cell: boolean;
  cellId: string | null;
  library: boolean;
  /** VS Code's link to it, less the line's number. */
  editorLink: string | null;
}

export interface Finding {
  severity: "error" | "warning" | "latent";
  /** The sign on the box that is to blame, and its word in the legend. */
  sign: [string, string];
  lead: string;
  message: string;
  chip: string;
  variable: string | null;
  tensor: string;
  /** Empty unless the fault comes from an older run of a cell. */
  olderRun: string;
  reasons: string[];
  notes: string[];
  advice: string;
  labels: Label[];
  timeline: Moment[];
  loop: Moment[];
  fixes: Fix[];
}

export interface Label {
  /** Its role in the report. A cut is drawn as a write is. */
  name: string;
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

/** A version of a tensor, or a forward, a backward or a step on the way to the fault. */
export interface Moment {
  role: string;
  word: string;
  number: number | null;
  text: string;
  version: number | null;
  place: Place | null;
}

export interface Fix {
  title: string;
  scope: "local" | "structural" | "choice";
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
  edits: Replacement[];
}

/** New lines for those from `start` up to `end`, counted from 0. */
export interface Replacement {
  start: number;
  end: number;
  lines: string[];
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
  isCutOff: boolean;
  title: string;
  place: Place | null;
  lines: Place[];
  callers: Place[];
  steps: number[];
  /** Those that mark this box. */
  findings: number[];
  /** The rows of the Learning view whose parameters it uses. */
  rows: number[];
  facts: [name: string, value: string][];
  saved: { name: string; about: string; state: string }[];
}

export interface Listing {
  /** Null for a line that is left out. */
  lines: ([style: string, text: string][] | null)[];
  /** Of a cell's whole text. Null for a file. */
  checksum: number | null;
  memory: Record<string, [size: string, shade: number] | undefined>;
}

export interface Entry {
  title: string;
  module: string;
  /** Those whose methods were running, innermost first. */
  classes: string[];
  hidden: string;
  place: Place | null;
  position: number;
  onPath: boolean;
  count: number;
}

export interface Opening {
  summary: Summary;
  scene: Scene;
  /** By the index of a source. */
  listings: Record<number, Listing | undefined>;
  pictureStyle: string;
  /** For each finding and each source's index: the cells to run again once that is edited. */
  reruns?: Record<string, SourceName[] | undefined>[];
}

/** A kernel, or the data inside an exported page. A rejection's message is for the user. */
export interface Backend {
  live: boolean;
  scene(request: SceneRequest): Promise<Scene>;
  listing(source: number): Promise<Listing>;
  index(): Promise<Entry[]>;
  packedJson(): Promise<string>;
  notebook(): Promise<Notebook | null>;
  /** The remark says why the fix still has its earlier verdict, if so. */
  verify?(asked: FixIndex, waiter: Waiter): Promise<{ summary: Summary; remark: string }>;
}

export interface FixIndex {
  finding: number;
  fix: number;
}

/** Follows a request that takes long, and may cancel it. */
export interface Waiter {
  signal: AbortSignal;
  onProgress(progress: Progress): void;
}

export interface Progress {
  text: string;
  /** How the user can stop it now. */
  cancel: "button" | "interrupt" | "none";
}

export interface PageData extends Opening {
  packedScenes: string;
  listings: Listing[];
  index: Entry[];
  packedJson: string;
}

export interface WidgetData extends Opening {
  /** The first view of each further finding, packed. */
  otherScenes: string;
  staticClass: string;
  modelId: string;
}

export interface Reply {
  id: string;
  result?: unknown;
  error?: string;
  /** More replies follow. */
  progress?: string;
}

/** The part of anywidget's model that is used. */
export interface Model {
  get(name: "opening"): WidgetData;
  send(content: object): void;
  on(event: "msg:custom", callback: (reply: Reply) => void): void;
  /** Comes when the kernel is restarted or lost. */
  on(event: "comm_live_update", callback: () => void): void;
  off(event: "msg:custom", callback: (reply: Reply) => void): void;
  off(event: "comm_live_update", callback: () => void): void;
  widget_manager: {
    kernel?: Kernel | null;
    context?: { sessionContext?: { session?: { kernel: Kernel | null } | null } };
    get_model(id: string): Promise<{ views: Record<string, Promise<WidgetView>> }>;
  };
}

/** The part of JupyterLab's kernel connection that is used. */
export interface Kernel {
  interrupt(): Promise<void>;
  anyMessage?: Record<"connect" | "disconnect", (slot: KernelListener) => void>;
}

export type KernelListener = (
  kernel: Kernel,
  traffic: { direction: "send" | "recv"; msg: { content: { data?: { content?: Reply } } } },
) => void;

/** One cell's part in an Apply. */
export interface Applied {
  cell: Cell;
  before: string[];
  after: string[];
}

/** ipywidgets 7 has the older name. */
export interface WidgetView {
  el: HTMLElement;
  luminoWidget?: LuminoWidget;
  pWidget?: LuminoWidget;
}

export interface LuminoWidget {
  parent: LuminoWidget | null;
}

/** The part of JupyterLab's `Notebook` widget that is used. */
export interface Notebook extends LuminoWidget {
  widgets: Cell[];
  activeCellIndex: number;
  mode: "command" | "edit";
  model: { contentChanged: Record<"connect" | "disconnect", (slot: () => void) => void> } | null;
  deselectAll(): void;
  scrollToItem(index: number, align: "start"): Promise<void>;
}

/** The part of JupyterLab's `Cell` widget that is used. */
export interface Cell {
  model: {
    id: string;
    type: string;
    executionCount?: number | null;
    sharedModel: {
      getSource(): string;
      updateSource(start: number, end: number, text: string): void;
    };
  };
  ready: Promise<void>;
  inputHidden: boolean;
  /** Only in a Markdown cell. The level is below 1 if it has no heading. */
  headingInfo?: { level: number };
  headingCollapsed?: boolean;
  editor: {
    setCursorPosition(position: { line: number; column: number }): void;
    revealPosition(position: { line: number; column: number }): void;
    focus(): void;
  } | null;
}
