// Runs `wingbeat lsp` with the standard language client, which shows its suggestions inline.
// This adds what LSP lacks: reports of the cursor's moves, and an item in the status bar.

import * as vscode from "vscode";
import { LanguageClient, State } from "vscode-languageclient/node";

const API_KEY_SECRET = "apiKey";
const DOCUMENTS = [{ scheme: "file" }, { scheme: "untitled" }, { scheme: "vscode-notebook-cell" }];

/** The parameters of the server's `didChangeStatus` notification. */
interface Status {
  kind: "Normal" | "Error";
  busy: boolean;
  message: string;
}

let client: LanguageClient | undefined;

export function activate(context: vscode.ExtensionContext): void {
  const log = vscode.window.createOutputChannel("Wingbeat", { log: true });
  const statusItem = vscode.window.createStatusBarItem(vscode.StatusBarAlignment.Right);
  statusItem.name = "Wingbeat";
  statusItem.command = "wingbeat.showLog";

  // Each restart waits for the one before it, so that two servers never run at once.
  let restarts = Promise.resolve();
  const restart = (): Promise<void> => (restarts = restarts.then(() => start(context, log, statusItem)));

  context.subscriptions.push(
    log,
    statusItem,
    vscode.commands.registerCommand("wingbeat.restart", restart),
    vscode.commands.registerCommand("wingbeat.showLog", () => log.show()),
    vscode.commands.registerCommand("wingbeat.setApiKey", () => askForApiKey(context.secrets)),
    context.secrets.onDidChange(restart),
    vscode.workspace.onDidChangeConfiguration(change => change.affectsConfiguration("wingbeat") && restart()),
    vscode.window.onDidChangeTextEditorSelection(reportCursor),
    vscode.window.onDidChangeActiveTextEditor(reportCursor),
  );
  void restart();
}

export async function deactivate(): Promise<void> {
  const previous = client;
  client = undefined;
  if (previous?.isRunning()) await previous.dispose();
}

async function start(
  context: vscode.ExtensionContext,
  log: vscode.LogOutputChannel,
  statusItem: vscode.StatusBarItem,
): Promise<void> {
  const settings = vscode.workspace.getConfiguration("wingbeat");
  const command = settings.get<string>("path") || "wingbeat";
  try {
    await deactivate();
    const env = { ...process.env };
    // Variables and not flags, because other users can read a process's arguments.
    env.WINGBEAT_URL = settings.get<string>("url") || env.WINGBEAT_URL;
    env.WINGBEAT_API_KEY = (await context.secrets.get(API_KEY_SECRET)) || env.WINGBEAT_API_KEY;
    const model = settings.get<string>("model");
    const args = ["lsp"];
    if (model) args.push(`--model=${model}`);
    if (!settings.get<boolean>("otherFiles")) args.push("--no-other-files");

    client = new LanguageClient("wingbeat", "Wingbeat", { command, args, options: { env } }, {
      documentSelector: DOCUMENTS,
      outputChannel: log,
      // A client that names its plugin gets the status notifications.
      initializationOptions: { editorPluginInfo: { name: "wingbeat-vscode" } },
    });
    client.onNotification("didChangeStatus", (status: Status) => showStatus(statusItem, status));
    client.onDidChangeState(({ newState }) => {
      if (newState === State.Stopped) showStatus(statusItem, failure("wingbeat lsp has stopped"));
    });
    await client.start();
    reportCursor();
  } catch (error) {
    const advice = "Install Wingbeat, or set wingbeat.path to the program.";
    const message = `Cannot run "${command} lsp". ${advice} (${String(error)})`;
    showStatus(statusItem, failure(message));
    void vscode.window.showErrorMessage(message);
  }
}

/** Lets the server compute the prompt for a new place before the user types there. */
function reportCursor(): void {
  const editor = vscode.window.activeTextEditor;
  if (!client?.isRunning() || !editor?.selection.isEmpty) return;
  if (!vscode.languages.match(DOCUMENTS, editor.document)) return;
  const params = client.code2ProtocolConverter.asTextDocumentPositionParams(editor.document, editor.selection.active);
  void client.sendNotification("wingbeat/didMoveCursor", params);
}

function failure(message: string): Status {
  return { kind: "Error", busy: false, message };
}

function showStatus(item: vscode.StatusBarItem, { kind, busy, message }: Status): void {
  const hasFailed = kind === "Error";
  item.text = `$(${hasFailed ? "error" : busy ? "loading~spin" : "check"}) Wingbeat`;
  item.tooltip = message || "Wingbeat is ready";
  item.backgroundColor = hasFailed ? new vscode.ThemeColor("statusBarItem.errorBackground") : undefined;
  item.show();
}

async function askForApiKey(secrets: vscode.SecretStorage): Promise<void> {
  const prompt = "The API key for your Wingbeat server. Leave it empty to remove the stored key.";
  const key = await vscode.window.showInputBox({ prompt, password: true, ignoreFocusOut: true });
  if (key === undefined) return;
  await (key.trim() ? secrets.store(API_KEY_SECRET, key.trim()) : secrets.delete(API_KEY_SECRET));
}
