// Asks for one suggestion as Tabby's plugins do, reports it as shown and accepted, and prints it.
// It prints null if the agent has no suggestion to show.
const { TabbyAgent } = require("tabby-agent");

async function main([endpoint, token, before, after]) {
  const agent = new TabbyAgent();
  const config = { server: { endpoint, token }, anonymousUsageTracking: { disable: true } };
  await agent.initialize({ config: { ...config, completion: { timeout: 60_000 } } });
  const place = { text: before + after, position: before.length, manually: true };
  const answer = await agent.provideCompletions({ filepath: "app.py", language: "python", ...place });
  const [choice] = answer.choices;
  if (!choice) {
    console.log("null");
    process.exit();
  }
  for (const type of ["view", "select"]) {
    await agent.postEvent({ type, completion_id: answer.id, choice_index: choice.index });
  }
  const health = agent.getServerHealthState();
  console.log(JSON.stringify({ status: agent.getStatus(), health, text: choice.text }));
  process.exit();
}

main(process.argv.slice(2));
