package layouts

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// Grid holds the sizes of the parallel axes. A size of 0 is one that was not named, or that the
// layout does not have. The JSON keys are the flags' names.
type Grid struct {
	TP  int `json:"tp,omitempty"`
	PP  int `json:"pp,omitempty"`
	VPP int `json:"vpp,omitempty"`
	EP  int `json:"ep,omitempty"`
	ETP int `json:"etp,omitempty"`
	// TP2 is the second tensor axis of a two-dimensional rule file.
	TP2 int `json:"tp2,omitempty"`
	// DP is the number of data-parallel ranks, where the files depend on it.
	DP int `json:"dp,omitempty"`
	// PPLayers counts the layers of each pipeline stage.
	PPLayers []int `json:"pp_layers,omitempty"`
}

// Dialect holds the choices, other than the grid, that a layout offers. Zero is the default.
// The JSON keys are the flags' names.
type Dialect struct {
	Experts         string            `json:"experts,omitempty"`
	Impl            string            `json:"impl,omitempty"`
	VocabMultiple   int               `json:"vocab_multiple,omitempty"`
	VocabPadding    string            `json:"vocab_padding,omitempty"`
	TPExtendEP      *bool             `json:"tp_extend_ep,omitempty"`
	NanotronVersion string            `json:"nanotron_version,omitempty"`
	RopeInterleaved *bool             `json:"rope_interleaved,omitempty"`
	MaxShardSize    int64             `json:"max_shard_size,omitempty"`
	Set             map[string]string `json:"set,omitempty"`
	// OptimizerForm is how training state is stored, where the layout has several ways.
	OptimizerForm string `json:"optimizer_form,omitempty"`
	// Reflink places the data at offsets that let the file system share the source's blocks.
	Reflink bool `json:"reflink,omitempty"`
	// LayerKeys is "stacked" or "numbered", where the layout can store alike layers either way.
	LayerKeys string `json:"layer_keys,omitempty"`
	// Iteration is the number under which the checkpoint is saved.
	Iteration int `json:"iteration,omitempty"`
}

// String writes the grid as "TP2 PP2 EP4".
func (g Grid) String() string {
	var words []string
	for flag, value := range setFields(g) {
		if size, ok := value.(int); ok {
			words = append(words, strings.ToUpper(strings.Replace(flag, "tp2", "tp2=", 1))+strconv.Itoa(size))
		} else {
			words = append(words, fmt.Sprint("layers ", value))
		}
	}
	return strings.Join(words, " ")
}

// GPUs returns the fewest GPUs on which the grid runs, or 0 if no size is set. Where experts have a
// tensor size of their own, their grid lies over the same ranks as the dense one.
func (g Grid) GPUs() int {
	if g.TP+g.PP+g.EP+g.TP2 == 0 {
		return 0
	}
	dense, experts := max(g.TP, 1)*max(g.TP2, 1)*max(g.DP, 1), max(g.EP, 1)
	if g.ETP == 0 {
		return max(g.PP, 1) * dense * experts
	}
	stage := dense
	for stage%(experts*g.ETP) != 0 {
		stage += dense
	}
	return max(g.PP, 1) * stage
}

// Allow refuses every flag that is set and is not among those listed, such as "tp" or "vocab-multiple".
// A grid size of 1 asks for nothing, so it is always allowed.
func (t Target) Allow(layout string, flags ...string) error {
	for _, options := range []any{t.Grid, t.Dialect} {
		for flag, value := range setFields(options) {
			if _, isGrid := options.(Grid); !slices.Contains(flags, flag) && (!isGrid || value != 1) {
				return fmt.Errorf("--%s does not apply to %s, which takes --%s", flag, layout, strings.Join(flags, " --"))
			}
		}
	}
	return nil
}

// setFields yields the flag name and the value of each field that is not zero.
func setFields(options any) func(yield func(string, any) bool) {
	return func(yield func(string, any) bool) {
		for field, value := range reflect.ValueOf(options).Fields() {
			key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if !value.IsZero() && !yield(strings.ReplaceAll(key, "_", "-"), value.Interface()) {
				return
			}
		}
	}
}

// Divisors returns the divisors of n in ascending order.
func Divisors(n int) []int {
	var divisors []int
	for d := 1; d*d <= n; d++ {
		if n%d == 0 {
			divisors = append(divisors, d, n/d)
		}
	}
	slices.Sort(divisors)
	return slices.Compact(divisors)
}

// CheckDivides returns an error such as "--ep 8 does not divide 60 experts; valid: 1 2 3 4 ...".
func CheckDivides(flag string, size, count int, what string) error {
	if size > 0 && count%size == 0 {
		return nil
	}
	return fmt.Errorf("--%s %d does not divide %d %s; valid: %s", flag, size, count, what, strings.Trim(fmt.Sprint(Divisors(count)), "[]"))
}
