// Package outcome holds what the checks find and measure. Package verify exports the same facts under
// types of its own, which the packages below it cannot import.
package outcome

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/tensor"
)

// The names of the checks.
const (
	Tensors   = "tensors"
	MoE       = "moe"
	Logits    = "logits"
	Modules   = "modules"
	Config    = "config"
	Optimizer = "optimizer"
)

// The causes that more than one check can give.
const (
	CauseReplicas = "replicas disagree"
	CauseConfig   = "config differs"
)

// Finding is one failure. verify.Finding documents its fields.
type Finding struct {
	Check               string
	Layer, Expert       *int
	Block, Stage        string
	Param, File, Tensor string
	Message, Cause      string
	NotFinite           bool
}

// At returns f located in the first of the stored tensors.
func (f Finding) At(views []tensor.View) Finding {
	if len(views) > 0 {
		f.File, f.Tensor = views[0].File.Name(), views[0].Name
	}
	return f
}

// Saying returns f with a message.
func (f Finding) Saying(format string, args ...any) Finding {
	f.Message = fmt.Sprintf(format, args...)
	return f
}

// Place says where in the model the finding lies, as in "layer 3 moe expert 5, first GEMM".
func (f Finding) Place() string {
	if f.Param != "" {
		return f.Param
	}
	var words []string
	if f.Layer != nil {
		words = append(words, fmt.Sprint("layer ", *f.Layer))
	}
	words = append(words, f.Block)
	if f.Expert != nil {
		words = append(words, fmt.Sprint("expert ", *f.Expert))
	}
	place := strings.Join(words, " ")
	if f.Stage != "" && !strings.Contains(f.Block, f.Stage) {
		place += ", " + f.Stage
	}
	return place
}

// Log collects the findings and warnings of all checks, in order.
type Log struct {
	Findings []Finding
	Warnings []string
}

// Add records a failure.
func (l *Log) Add(f Finding) { l.Findings = append(l.Findings, f) }

// PutFirst moves a check's findings before all others, and counts them.
func (l *Log) PutFirst(check string) int {
	var own, others []Finding
	for _, f := range l.Findings {
		if f.Check == check {
			own = append(own, f)
		} else {
			others = append(others, f)
		}
	}
	l.Findings = append(own, others...)
	return len(own)
}

// Warnf records a warning, once.
func (l *Log) Warnf(format string, args ...any) {
	if warning := fmt.Sprintf(format, args...); !slices.Contains(l.Warnings, warning) {
		l.Warnings = append(l.Warnings, warning)
	}
}
