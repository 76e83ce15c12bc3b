// A notebook or a page stores only the lines that its report needs. A live kernel has the others.
/** @import { Backend, Listing } from "./types.js" */
import { linesOf } from "./edits.js";

/** The sources of one report, each as whole as it can be had. */
export class Listings {
  /** @type {Map<number, Listing>} */
  #answered = new Map();
  /** @type {Map<number, Promise<Listing>>} */
  #asked = new Map();
  /** Cells that the notebook has had as they were checked. @type {Map<number, string[]>} */
  #recognised = new Map();

  /** @param {Record<number, Listing | undefined>} stored @param {Backend} backend
   * @param {(source: number) => void} onWhole */
  constructor(stored, backend, onWhole) {
    this.stored = stored;
    this.backend = backend;
    this.onWhole = onWhole;
  }

  /** It waits for the kernel only if nothing of this source is stored. @param {number} source */
  async atHand(source) {
    const listing = this.#answered.get(source) ?? this.stored[source];
    if (!listing) return this.#whole(source);
    if (listing.lines.includes(null)) this.#whole(source).catch(() => undefined);
    return listing;
  }

  /** Whether a cell's text is the one that was checked.
   * @param {number} source @param {string} text */
  async isAsChecked(source, text) {
    const listing = await this.atHand(source);
    const [kept, now] = [plainLines(listing), linesOf(text)];
    if (!kept.includes(null)) return linesOf(kept.join("\n")).join("\n") === now.join("\n");
    const agree = now.every((line, index) => kept[index] === null || kept[index]?.startsWith(line));
    return agree && checksum(now.join("\n")) === listing.checksum;
  }

  /**
   * All lines of a cell as it was checked. A busy or lost kernel is not needed for that while the
   * notebook still has them.
   * @param {number} source @param {string[]} texts of the cells that it could be
   */
  async checkedLines(source, texts) {
    for (const text of texts) {
      if (await this.isAsChecked(source, text)) this.#recognised.set(source, linesOf(text));
    }
    let lines = this.#recognised.get(source) ?? plainLines(await this.atHand(source));
    if (lines.includes(null)) lines = plainLines(await this.#whole(source));
    if (lines.includes(null))
      throw new Error("This stored report has only some of the cell's lines. Run the cell again.");
    return linesOf(lines.join("\n"));
  }

  /** @param {number} source */
  #whole(source) {
    let asked = this.#asked.get(source);
    if (!asked) {
      asked = this.backend.listing(source).then((listing) => {
        this.#answered.set(source, listing);
        if (listing !== this.stored[source]) this.onWhole(source);
        return listing;
      });
      this.#asked.set(source, asked);
      asked.catch(() => this.#asked.delete(source));
    }
    return asked;
  }
}

/** Null for a line that is left out. @param {Listing} listing */
export function plainLines({ lines }) {
  return lines.map((pieces) => pieces?.map(([, text]) => text).join("") ?? null);
}

/** As in `payload/details.py`. @param {string} text */
function checksum(text) {
  let total = 0;
  for (const letter of text) total = (total * 2 ** 32 + (letter.codePointAt(0) ?? 0)) % 65521;
  return total;
}
