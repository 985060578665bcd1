package verify

import (
	"math"

	"encoding/json"

	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// Report is what Run found. Its JSON form is stable, and the same for the same inputs on one device.
type Report struct {
	Passed bool `json:"ok"`
	// Verdict sums the report up in one line.
	Verdict string `json:"verdict"`
	// NotShown lists the checks that were left out, skipped or stopped. A report can pass without them.
	// It lists "config" if the configs differ in settings that are not known.
	NotShown []Check `json:"not_shown,omitempty"`
	// PaddingDiffers says that the rows which both subjects store after the vocabulary are not the same.
	PaddingDiffers bool `json:"padding_differs,omitempty"`
	// A and B are the subjects' names, and Expect the recording's.
	A      string        `json:"a"`
	B      string        `json:"b,omitempty"`
	Expect string        `json:"expect,omitempty"`
	Checks []CheckResult `json:"checks"`
	// Findings lists what failed: of the tensors first, then in the order of the forward pass.
	Findings []Finding `json:"findings"`
	Warnings []string  `json:"warnings,omitempty"`
	// Edited names the parameters that an insertion of zero experts changed.
	Edited  []string       `json:"edited,omitempty"`
	Tensors *TensorTotals  `json:"tensors,omitempty"`
	Forward *Forward       `json:"forward,omitempty"`
	Modules []ModuleResult `json:"modules,omitempty"`
	// Rounding is set if Options.Quantized was.
	Rounding *Rounding `json:"rounding,omitempty"`
	// Optimizer is set if the subjects have Training.
	Optimizer *OptimizerTotals `json:"optimizer,omitempty"`
	// Shares is set if Options.Part was. With fewer than their Count, the report covers only those.
	Shares []ShareResult `json:"shares,omitempty"`
}

// CheckResult is the verdict of one check.
type CheckResult struct {
	Check  Check  `json:"check"`
	Status Status `json:"status"`
	// Summary says what was compared, or why nothing was.
	Summary string `json:"summary"`
}

// Status says how a check ended.
type Status string

// The statuses.
const (
	Passed  Status = "passed"
	Failed  Status = "failed"
	Skipped Status = "skipped"
	// Stopped is a check that found nothing before another's failure ended the forward pass.
	Stopped Status = "stopped"
)

// Finding is one failure. Fields that do not apply, or could not be told, are zero.
type Finding struct {
	Check Check `json:"check"`
	Layer *int  `json:"layer,omitempty"`
	// Block is a Block's name.
	Block  string `json:"block,omitempty"`
	Expert *int   `json:"expert,omitempty"`
	// Stage is router, first GEMM, activation, second GEMM, combine, attention or norm.
	Stage string `json:"stage,omitempty"`
	// Param is the logical name of a tensor, and Tensor its name in File.
	Param   string `json:"param,omitempty"`
	File    string `json:"file,omitempty"`
	Tensor  string `json:"tensor,omitempty"`
	Message string `json:"message"`
	// Cause is the likeliest explanation.
	Cause string `json:"cause,omitempty"`
	// NotFinite says that A itself computes NaN or infinity here, which is no difference from anything.
	NotFinite bool `json:"not_finite,omitempty"`
}

// TensorTotals counts the work of the tensors check.
type TensorTotals struct {
	Compared  int   `json:"compared"`
	Replicas  int   `json:"replicas"`
	Bytes     int64 `json:"bytes"`
	Different int   `json:"different"`
}

// OptimizerTotals counts the work of the optimizer check.
type OptimizerTotals struct {
	Compared int `json:"compared"`
	Replicas int `json:"replicas"`
	// Masters were held to their weights.
	Masters   int `json:"masters"`
	Counters  int `json:"counters"`
	Different int `json:"different"`
}

// Rounding measures how far the quantised tensors lie from the originals: all together, and the worst.
type Rounding struct {
	Tensors    int     `json:"tensors"`
	Error      Measure `json:"error"`
	Worst      string  `json:"worst,omitempty"`
	WorstError Measure `json:"worst_error"`
	// Norm is the L2 norm of all the originals, to which Error is relative.
	Norm Measure `json:"norm"`
}

// Forward holds the measurements of the forward checks.
type Forward struct {
	Device string `json:"device"`
	Tokens int    `json:"tokens"`
	Seed   uint64 `json:"seed"`
	// Tolerance is that of a block or an expert.
	Tolerance float64 `json:"tolerance"`
	// Lossy says that changes of routing were excused, as Options.AllowRerouting asks.
	Lossy bool `json:"lossy,omitempty"`
	// Outer has the embedding, the head and the logits, and the drift of each share that ends before the head.
	Outer   []Block       `json:"outer,omitempty"`
	Layers  []LayerResult `json:"layers"`
	Routing Routing       `json:"routing"`
	// MoEBlocks counts those that ran, and Experts their routed experts.
	MoEBlocks int `json:"moe_blocks"`
	Experts   int `json:"experts"`
	// Padding has an element for each subject whose head has padding rows.
	Padding []Padding `json:"padding,omitempty"`
	// Unexercised lists what no forward pass ran.
	Unexercised []string `json:"unexercised,omitempty"`
}

// Padding is the share of a subject's softmax that goes to rows which are no tokens.
type Padding struct {
	Name string `json:"name"`
	Rows int    `json:"rows"`
	// Probability is the mean over the input's tokens. WithMeanRows is what it would be if each padding row
	// were the mean of the head's other rows.
	Probability  Measure `json:"probability"`
	WithMeanRows Measure `json:"with_mean_rows"`
}

// LayerResult holds the measurements of one layer.
type LayerResult struct {
	Layer  int     `json:"layer"`
	Blocks []Block `json:"blocks,omitempty"`
	// Experts has the error of each expert, then of each zero expert.
	Experts []Measure `json:"experts,omitempty"`
	Routing Routing   `json:"routing,omitzero"`
	// Drift is the error after this layer when B runs on its own activations.
	Drift *Measure `json:"drift,omitempty"`
}

// Block is the error of one block's output, when both sides are given the same input. That of a router
// is the greatest difference between its biased scores.
type Block struct {
	Name      string  `json:"name"`
	Error     Measure `json:"error"`
	Tolerance float64 `json:"tolerance"`
	// OK may hold above the tolerance if Options.AllowRerouting excuses the block, or if the logits drift
	// by rounding alone.
	OK bool `json:"ok"`
}

// Routing counts tokens, once in each MoE layer that they pass.
type Routing struct {
	Tokens int `json:"tokens"`
	// Rerouted tokens went to other experts. NearTies did too, but between scores that rounding can reorder.
	Rerouted int `json:"rerouted"`
	NearTies int `json:"near_ties"`
}

// String says how many tokens were rerouted.
func (r Routing) String() string { return outcome.Routing(r).String() }

// Measure is an error as the L2 norm of the difference over that of the reference. It is NaN if
// either side was not finite, which JSON has as the string "NaN".
type Measure float64

const jsonNaN = `"NaN"`

// String writes two digits.
func (m Measure) String() string { return outcome.Measure(m).String() }

// MarshalJSON implements json.Marshaler.
func (m Measure) MarshalJSON() ([]byte, error) {
	if !outcome.Measure(m).Finite() {
		return []byte(jsonNaN), nil
	}
	return json.Marshal(float64(m))
}

// UnmarshalJSON implements json.Unmarshaler.
func (m *Measure) UnmarshalJSON(data []byte) error {
	if string(data) == jsonNaN {
		*m = Measure(math.NaN())
		return nil
	}
	return json.Unmarshal(data, (*float64)(m))
}

// OK reports whether no check failed.
func (r *Report) OK() bool { return r.Passed }

func (r *Report) result(check Check) *CheckResult {
	for i := range r.Checks {
		if r.Checks[i].Check == check {
			return &r.Checks[i]
		}
	}
	return nil
}

// Place says where in the model the finding lies, as in "layer 3 moe expert 5, first GEMM".
func (f Finding) Place() string { return f.internal().Place() }

// ModuleResult is the outcome of one Module on one subject's ranks.
type ModuleResult struct {
	Name string `json:"name"`
	// Error is that of the worst token.
	Error     Measure `json:"error"`
	Tolerance float64 `json:"tolerance"`
	OK        bool    `json:"ok"`
	// Problem says why the tensors could not be run at all.
	Problem string `json:"problem,omitempty"`
}
