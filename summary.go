package moeckpt

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/verify"
)

// Summary says what was written or, in a dry run, what would be.
type Summary struct {
	// Source is nil for Synth.
	Source      *Description `json:"source,omitempty"`
	Destination Description  `json:"destination"`
	// GPUs is the fewest on which the destination's grid runs, or 0 if it has none.
	GPUs int `json:"gpus,omitempty"`
	// Files and Bytes cover the whole output, whichever part this process wrote.
	Files []FileSize `json:"files"`
	Bytes int64      `json:"bytes"`
	// Carried names the tensors that lie outside the architecture and were kept as they are.
	Carried []string `json:"carried"`
	// Training is nil if the output holds weights only.
	Training *TrainingState `json:"training,omitempty"`
	// Omitted lists all that the source stores and the output does not.
	Omitted []layouts.Omission `json:"omitted"`
	// Rules says which rule of a rule file took each tensor.
	Rules    map[string]string `json:"rules,omitempty"`
	Edits    []string          `json:"edits,omitempty"`
	Warnings []string          `json:"warnings"`
	// Rounding has the error of each kind of matrix that was quantised.
	Rounding []Rounding `json:"rounding,omitempty"`

	DryRun bool `json:"dry_run"`
	// Written counts the bytes of tensors that this process wrote, in Seconds.
	Written int64   `json:"written"`
	Seconds float64 `json:"seconds"`
	// Shared counts those of them that take no new space, because of Dialect.Reflink. In a dry run
	// it is an estimate, for a file system that can share blocks.
	Shared int64 `json:"shared,omitempty"`
	// Part is "I/N" if the run is shared. Waiting lists the parts that have not finished.
	Part    string `json:"part,omitempty"`
	Waiting []int  `json:"waiting,omitempty"`
	// Verified lists the shares of the verification that this process did, and Verifying those that others still do.
	Verified  []int `json:"verified,omitempty"`
	Verifying []int `json:"verifying,omitempty"`
	// Published says that the destination is complete.
	Published bool `json:"published"`
	// Verification, in a shared run, is set for the part that publishes and for those that learn of a failure.
	Verification *verify.Report `json:"verification,omitempty"`
}

// Description says where a checkpoint is and what form it has.
type Description struct {
	Path   string `json:"path"`
	Layout string `json:"layout"`
	// Family is the model_type, if it is known.
	Family  string          `json:"family,omitempty"`
	Grid    layouts.Grid    `json:"grid"`
	Dialect layouts.Dialect `json:"dialect"`
}

// FileSize is one file of an output.
type FileSize struct {
	Path string `json:"path"`
	Size int64  `json:"size"`
}

func describe(c *source.Checkpoint) Description {
	d := Description{Path: c.Path, Layout: c.Layout, Grid: c.Grid, Dialect: c.Dialect}
	if c.Model.Config != nil {
		d.Family = c.Model.Config.Family()
	}
	return d
}

// distinct keeps the first of each text.
func distinct(texts []string) (kept []string) {
	for _, text := range texts {
		if !slices.Contains(kept, text) {
			kept = append(kept, text)
		}
	}
	return kept
}

func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
