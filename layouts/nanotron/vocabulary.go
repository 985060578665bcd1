package nanotron

import (
	"encoding/json"
	"fmt"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// note is what moeckpt.json keeps for this layout.
type note struct {
	// Vocab and VocabPadded are those of the Spec that was written, and Rows is Vocab rounded up.
	Vocab       int  `json:"vocab"`
	VocabPadded bool `json:"vocab_padded,omitempty"`
	Rows        int  `json:"rows"`
}

// findVocabulary recovers the true vocabulary. The trainer rounds it up to a multiple, which is 0 if
// unknown, and saves only the result. A hint is followed only if padding explains the rows that it
// leaves out: tokens may have been added since.
func findVocabulary(spec *model.Spec, multiple int, hints layouts.Hints) (warnings []string) {
	rows := spec.Vocab
	spec.VocabPadded = multiple != 1
	var written note
	if json.Unmarshal(hints.Note, &written) == nil && written.Rows == rows && written.Vocab > 0 && written.Vocab <= rows {
		spec.Vocab, spec.VocabPadded = written.Vocab, written.VocabPadded
		if hints.Spec == nil || hints.Spec.Vocab == written.Vocab {
			return nil
		}
		if written.VocabPadded {
			multiple = 0
		}
	}
	if hints.Spec == nil {
		return nil
	}
	if padding := rows - hints.Spec.Vocab; padding < 0 || multiple > 0 && padding >= multiple {
		return []string{fmt.Sprintf("the config's vocab_size is %d, but padding cannot have made that the %d rows that are stored; keeping %d",
			hints.Spec.Vocab, rows, spec.Vocab)}
	}
	spec.Vocab, spec.VocabPadded = hints.Spec.Vocab, hints.Spec.VocabPadded
	return nil
}

// vocabularyPadding accounts for the rows past the true vocabulary.
func vocabularyPadding(spec *model.Spec, rows int, values shard.Values) (omitted []layouts.Omission) {
	for _, role := range []model.Role{model.Embedding, model.Head} {
		name := model.Param{Role: role}.String()
		if v, ok := values[name]; ok && rows > spec.Vocab {
			omitted = append(omitted, layouts.Omission{Rule: "vocabulary padding", Name: name, Bytes: int64((rows - spec.Vocab) * spec.Hidden * v.DType().Size())})
		}
	}
	return omitted
}
