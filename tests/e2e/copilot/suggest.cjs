// Asks Copilot's own completion code for a suggestion, with a server's address as its override.
// Usage: node suggest.cjs URL BEFORE AFTER. Prints as JSON the suggestions, the file as each would
// leave it, and the requests made.
const [url, before, after] = process.argv.slice(2);
const internal = path => require(`@vscode/chat-lib/dist/src/_internal/${path}.js`);
const { createInlineCompletionsProvider } = require("@vscode/chat-lib");
const { CopilotToken, createTestExtendedTokenInfo } = internal("platform/authentication/common/copilotToken");
const { MutableObservableWorkspace } = internal("platform/inlineEdits/common/observableWorkspace");
const { Response } = internal("platform/networking/common/fetcherService");
const { CopilotTextDocument } = internal("extension/completions-core/vscode-node/lib/src/textDocument");

const ignore = () => {};
const never = () => ({ dispose: ignore });
const requests = [];

const fetcher = {
  async fetch(address, { method, headers, json, body = JSON.stringify(json), signal }) {
    if (!address.startsWith(`${url}/`)) throw new Error(`${address} is not the server under test`);
    const reply = await fetch(address, { method, headers, body, signal });
    requests.push({ address, body: JSON.parse(body), status: reply.status });
    return new Response(reply.status, reply.statusText, reply.headers, reply.body, "node-fetch", ignore, "", "");
  },
  getUserAgentLibrary: () => "node-fetch",
  makeAbortController: () => new AbortController(),
  isAbortError: error => error?.name == "AbortError",
  isInternetDisconnectedError: () => false,
  isFetcherError: () => false,
  disconnectAll: async () => {},
};

const copilotToken = new CopilotToken(createTestExtendedTokenInfo({ token: "token-from-github" }));
const provider = createInlineCompletionsProvider({
  fetcher,
  configOverrides: new Map([
    ["advanced.debug.overrideProxyUrl", url],
    ["advanced.debug.overrideEngine", "wingbeat"],
  ]),
  authService: {
    copilotToken,
    getCopilotToken: async () => copilotToken,
    resetCopilotToken: ignore,
    onDidAuthenticationChange: never,
    onDidAccessTokenChange: never,
    onDidCopilotTokenChange: never,
  },
  documentManager: {
    onDidChangeTextDocument: never,
    onDidOpenTextDocument: never,
    onDidCloseTextDocument: never,
    onDidFocusTextDocument: never,
    onDidChangeWorkspaceFolders: never,
    getTextDocumentsUnsafe: () => [],
    getWorkspaceFolders: () => [],
    findNotebook: ignore,
  },
  endpointProvider: { getAllCompletionModels: async () => [], onDidModelsRefresh: never },
  workspace: new MutableObservableWorkspace(),
  contextProviderMatch: async () => 0,
  telemetrySender: { sendTelemetryEvent: ignore },
  logTarget: { logIt: (level, ...message) => console.error(...message) },
  statusHandler: { didChange: ignore },
  notificationSender: { showWarningMessage: async message => console.error(message) },
  urlOpener: { open: ignore },
  editorInfo: { name: "vscode", version: "1.100.0" },
  editorPluginInfo: { name: "copilot", version: "1.0.0" },
  relatedPluginInfo: [],
  editorSession: { sessionId: "session", machineId: "machine" },
});

const document = CopilotTextDocument.create("file:///project/shapes.py", "python", 1, before + after);
provider.getInlineCompletions(document, document.positionAt(before.length)).then(suggestions => {
  const texts = (suggestions ?? []).map(suggestion => suggestion.displayText);
  const file = before + after;
  const accept = ({ range, insertText }) =>
    file.slice(0, document.offsetAt(range.start)) + insertText + file.slice(document.offsetAt(range.end));
  const files = (suggestions ?? []).map(accept);
  process.stdout.write(JSON.stringify({ suggestions: texts, files, requests }), () => process.exit());
});
