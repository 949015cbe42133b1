-- Once the language server is attached: types $KEYS, waits for a suggestion and prints it as JSON,
-- presses Tab, and saves the file.
local namespace = vim.api.nvim_create_namespace("nvim.lsp.inline_completion")

local function shown()
  local mark = vim.api.nvim_buf_get_extmarks(0, namespace, 0, -1, { details = true })[1]
  return mark and mark[4].virt_text[1][1]
end

local function once(condition, action)
  if condition() then
    action()
  else
    vim.defer_fn(function() once(condition, action) end, 20)
  end
end

once(function() return #vim.lsp.get_clients({ bufnr = 0 }) > 0 end, function()
  vim.api.nvim_input(vim.env.KEYS)
  once(shown, function()
    io.stdout:write(vim.json.encode(shown()))
    vim.api.nvim_input("<Tab>")
    once(function() return not shown() end, function() vim.cmd("wq") end)
  end)
end)
