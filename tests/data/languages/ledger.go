// Package ledger keeps accounts in memory.
package ledger

import (
	"errors"
	"fmt"
	"strings"
)

var ErrOverdrawn = errors.New("the account doesn't hold enough (see Balance)")

type Entry struct {
	Kind   rune   `json:"kind"`
	Amount int64  `json:"amount,omitempty"`
	Note   string `json:"note"`
}

func (l *Ledger) Apply(name string, entries ...Entry) error {
	account, ok := l.accounts[strings.ToLower(name)]
	if !ok {
		return fmt.Errorf("no account %q in '%s'", name, l.Title)
	}
	for index, entry := range entries {
		switch entry.Kind {
		case '+', '(':
			account.Balance += entry.Amount
		case '-':
			if account.Balance < entry.Amount {
				return fmt.Errorf("entry %d: %w", index, ErrOverdrawn)
			}
			account.Balance -= entry.Amount
		default:
			l.log(fmt.Sprintf("skipped %c", entry.Kind))
		}
		account.History = append(account.History, Entry{
			Kind: entry.Kind,
			Note: strings.Trim(entry.Note, "\"' "),
		})
	}
	defer func() {
		l.changed <- map[string][]int64{name: {account.Balance}}
	}()
	return nil
}
