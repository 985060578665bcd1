package verify

import (
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/share"
)

// Part names a share: one of Count runs of a model's layers, of about equal size. Every tensor, replica and optimizer
// state belongs to exactly one. The zero value is the whole model.
//
// A share without the embedding starts from seeded activations, and one without the head judges its drift
// in place of the logits. So all shares together judge every block, but run nothing from end to end.
type Part struct {
	// Index counts from 0.
	Index int `json:"index"`
	Count int `json:"count"`
}

// String writes "I/N".
func (p Part) String() string { return fmt.Sprintf("%d/%d", p.Index, p.Count) }

// ShareResult is a share that a Report covers.
type ShareResult struct {
	Part
	// Holds says what is in it, as in "the embedding, layers 0 to 14".
	Holds  string `json:"holds"`
	Passed bool   `json:"ok"`
}

// chooseShare confines the run to Options.Part.
func (r *run) chooseShare() error {
	switch s := r.Part; {
	case s.Index < 0 || s.Count < 0 || s.Index >= max(s.Count, 1):
		return fmt.Errorf("--part %v: want I/N with 0 <= I < N", s)
	case s.Count <= 1:
		return nil
	case r.Expect+r.Dump != "":
		return errors.New("--expect and --dump run the model from end to end, so they cannot be shared with --part")
	}
	r.models.Share = share.Of(r.subjects[0].Model, r.Part.Index, r.Part.Count)
	r.report.Shares = []ShareResult{{Part: r.Part, Holds: r.models.Share.String()}}
	return nil
}

// partial reports whether some of the model lies outside the report's shares.
func (r *Report) partial() bool { return len(r.Shares) > 0 && len(r.Shares) < r.Shares[0].Count }

// coverage names the shares of a partial report.
func (r *Report) coverage() string {
	if len(r.Shares) == 1 {
		return fmt.Sprintf("share %v (%s)", r.Shares[0].Part, r.Shares[0].Holds)
	}
	return fmt.Sprintf("shares %s of %d", lists.Abridged(lists.Map(r.Shares, func(_ int, s ShareResult) int { return s.Index })), r.Shares[0].Count)
}
