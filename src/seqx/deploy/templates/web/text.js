// Text to token ids and back.

const ABSENT = { added_tokens: [], normalizer: null, pre_tokenizer: null, post_processor: null, decoder: null };

export class Codec {
  #Tokenizer;
  #fields;
  #tokenizer;
  vocabulary = 0; // a model's is often padded with ids that stand for no text

  /** `Tokenizer` is the class from @huggingface/tokenizers, and `fields` the content of model.tokenizer.json. */
  constructor(Tokenizer, fields) {
    this.#Tokenizer = Tokenizer;
    this.#fields = { ...ABSENT, ...fields };
    this.#tokenizer = new Tokenizer(this.#fields, {});
    for (const id of this.#tokenizer.get_vocab(true).values()) this.vocabulary = Math.max(this.vocabulary, id + 1);
  }

  /** Each has an `id`, its name as `content`, and the flag `special`. */
  get addedTokens() {
    return this.#fields.added_tokens;
  }

  encode(text, special = true) {
    // With no token for the unknown, such a character would be dropped in silence.
    for (const character of new Set(text.match(/[^\s\p{M}\p{C}]/gu))) {
      const { ids } = this.#tokenizer.encode(character, { add_special_tokens: false });
      if (!ids.length || !ids.every(Number.isInteger)) throw new Error(`The tokenizer cannot encode ${character}.`);
    }
    return this.#tokenizer.encode(text, { add_special_tokens: special }).ids;
  }

  /** Bytes at the end that are not yet a whole character are left out. */
  decode(ids) {
    const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
    return ids.length ? this.#tokenizer.decode(ids, options).replace(/\uFFFD+$/, "") : "";
  }

  /** A copy in which some added tokens have new names, so that their old ones are ordinary text. */
  renamed(names) {
    const name = (old) => names.get(old) ?? old;
    const pieces = (pairs) => pairs.map(([piece, value]) => [name(piece), value]);
    const isOrdinary = (merge) => {
      const pair = Array.isArray(merge) ? merge : merge.split(" ");
      return ![...pair, pair.join("")].some((piece) => names.has(piece));
    };
    const { vocab, merges, unk_token } = this.#fields.model;
    const model = {
      ...this.#fields.model,
      vocab: Array.isArray(vocab) ? pieces(vocab) : Object.fromEntries(pieces(Object.entries(vocab))),
      merges: merges?.filter(isOrdinary),
      unk_token: name(unk_token),
    };
    const added_tokens = this.addedTokens.map((token) => ({ ...token, content: name(token.content) }));
    return new Codec(this.#Tokenizer, { ...this.#fields, model, added_tokens });
  }
}
