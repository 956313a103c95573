// Finds the credentials of this process that a request holds, so that the proxy can remove them from all it records.
// The rules are those of playhead/journal/environment.py.

const SECRET_VARIABLE = /(?:(?:^|_)(?:API_?KEY|TOKEN|SECRET|ACCESS_KEY|SECRET_KEY)|PASSWORD)$/i;
const TEMPLATE_VALUE = /your[_ -]|[_ -]here$|change[_ -]?me/i;
const URL_PASSWORD = /^[\w+]+:\/\/[^/:@]*:([^/]+)@/;
const BEARER_TOKEN = /\bBearer +([\w.~+/=-]+)/g;
const MAX_HEADER_LENGTH = 30_000;

/**
 * Build the header that lists credentials. It lists only those in the body, which the proxy is about to see anyway.
 * @param {string} body
 * @returns {Record<string, string>}
 */
export function secretsHeader(body) {
  const known = Object.entries(process.env).flatMap(([name, value]) => secretsInVariable(name, value ?? ""));
  const secrets = [...new Set(known)].filter((secret) => secret && body.includes(JSON.stringify(secret).slice(1, -1)));
  secrets.sort((first, second) => first.length - second.length);
  while (toAsciiJson(secrets).length > MAX_HEADER_LENGTH) secrets.pop();
  if (secrets.length === 0) return {};
  return { "x-playhead-secrets": toAsciiJson(secrets) };
}

/**
 * @param {string} name
 * @param {string} value
 */
function secretsInVariable(name, value) {
  if (SECRET_VARIABLE.test(name) || (/_KEY$/i.test(name) && looksRandom(value))) {
    const isPlaceholder = TEMPLATE_VALUE.test(value) && !looksRandom(value);
    return isPlaceholder ? [] : [value];
  }
  const password = URL_PASSWORD.exec(value)?.[1];
  if (password) return [percentDecode(password)];
  return Array.from(value.matchAll(BEARER_TOKEN), (match) => match[1]).filter(looksRandom);
}

/**
 * Whether a value has a long word of letters and digits. This tells an `OPENAI_KEY` from the path in an `S3_KEY`.
 * @param {string} value
 */
function looksRandom(value) {
  const longWords = value.match(/[\p{L}\p{N}]{12,}/gu) ?? [];
  return longWords.some((word) => /\d/.test(word) && /[A-Za-z]/.test(word));
}

/** @param {string} text */
function percentDecode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** @param {string[]} texts */
function toAsciiJson(texts) {
  const escape = (/** @type {string} */ character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(texts).replace(/[^ -~]/g, escape);
}
