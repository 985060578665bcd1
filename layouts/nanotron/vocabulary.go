package nanotron

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// note is what moeckpt.json keeps for this layout.
type note struct {
	// Vocab and VocabPadded are those of the Spec that was written, and Rows is Vocab rounded up.
	Vocab       int  `json:"vocab"`
	VocabPadded bool `json:"vocab_padded,omitempty"`
	Rows        int  `json:"rows"`
}

// findVocabulary sets the config's vocabulary to the rows that are stored, and spec's to the true one.
// The trainer rounds that up and saves only the result. A hint is followed only if padding explains
// the rows that it leaves out: tokens may have been added since.
func findVocabulary(spec *model.Spec, s *settings, inv *inventory, hints layouts.Hints) (warnings []string) {
	warnf := func(format string, args ...any) { warnings = append(warnings, fmt.Sprintf(format, args...)) }
	multiple, rows := inv.grid.TP*s.vocabMultiple(), cmp.Or(storedRows(inv), spec.Vocab) // multiple is 0 if unknown
	s.model.Vocab, spec.VocabPadded = rows, multiple != 1
	if claimed := spec.Vocab; claimed < rows && rows-claimed < multiple {
		spec.VocabPadded = false // nanotron would pad it to fit
		warnf("vocab_size is %d, but %d rows are stored; the rest is taken for padding, as in nanotron", claimed, rows)
	} else if claimed != rows {
		spec.Vocab = rows
		warnf("vocab_size is %d, but %d rows are stored; the rows are followed", claimed, rows)
	}
	var written note
	noted := json.Unmarshal(hints.Note, &written) == nil && written.Rows == rows && written.Vocab > 0 && written.Vocab <= rows
	if noted {
		if spec.Vocab, spec.VocabPadded = written.Vocab, written.VocabPadded; written.VocabPadded {
			multiple = 0 // the padding is that of an earlier grid
		}
	}
	if hints.Spec == nil || hints.Spec.Vocab == spec.Vocab && noted {
		return warnings
	}
	// An unknown multiple is taken to be a power of two times the tensor ranks.
	perRank := rows / inv.grid.TP
	hinted, spare := hints.Spec.Vocab, rows-hints.Spec.Vocab
	switch {
	case spare < 0 || spare >= cmp.Or(multiple, inv.grid.TP*(perRank&-perRank)):
		warnf("the config's vocab_size is %d, but padding cannot have made that the %d rows that are stored; keeping %d", hinted, rows, spec.Vocab)
		return warnings
	case hinted < spec.Vocab && !spec.VocabPadded:
		warnf("the config's vocab_size is %d, but the checkpoint records %d tokens; keeping those", hinted, spec.Vocab)
		return warnings
	case multiple == 0 && spare >= inv.grid.TP:
		warnf("the config's vocab_size is %d, so the last %d stored rows are taken for padding; the checkpoint does not say how it was padded", hinted, spare)
	}
	spec.Vocab, spec.VocabPadded = hinted, hints.Spec.VocabPadded
	return warnings
}

// storedRows counts the embedding's rows. It returns 0 if its shards are not sound, which bind reports.
func storedRows(inv *inventory) int {
	files := inv.weights["model."+embeddingName]
	if len(files) == 0 || len(files[0].view.Shape) != 2 || files[0].view.Shape[0] > maxVocab/len(files) {
		return 0
	}
	return len(files) * files[0].view.Shape[0]
}

// vocabularyPadding accounts for the rows past the true vocabulary.
func vocabularyPadding(m *model.Model) (omitted []layouts.Omission) {
	for _, role := range []model.Role{model.Embedding, model.Head} {
		if rows := m.Padding[role]; rows != nil {
			size := int64(rows.Shape().Elements() * rows.DType().Size())
			omitted = append(omitted, layouts.Omission{Rule: omit.VocabularyPadding, Name: model.Param{Role: role}.String(), Bytes: size})
		}
	}
	return omitted
}
