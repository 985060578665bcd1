package megatron

import (
	"encoding/json"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
)

// note is what moeckpt.json keeps for us.
type note struct {
	// VocabAtMost is set if the true vocabulary was unknown. Rows past it are padding that we added.
	VocabAtMost int `json:"vocab_at_most,omitempty"`
	// Vectors holds, by parameter, what reading the small vectors would not restore.
	Vectors map[string]notedVector `json:"vectors,omitempty"`
}

func (p *plan) note() json.RawMessage {
	if !p.arch.VocabPadded && len(p.noted) == 0 {
		return nil
	}
	text, _ := json.Marshal(note{cond.Pick(p.arch.VocabPadded, p.arch.Vocab, 0), p.noted}) // plain data cannot fail
	return text
}

// readNote returns an empty note for none, or for one that is not ours.
func readNote(text json.RawMessage) (noted note) {
	if json.Unmarshal(text, &noted) != nil {
		return note{}
	}
	return noted
}
