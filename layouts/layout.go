// Package layouts owns what all frameworks have in common: the Layout interface, the Checkpoint
// that a layout opens, the Grid that it writes for, and the registry. It knows no framework.
package layouts

import (
	"context"
	"encoding/json"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// Layout is one framework's way of storing a model.
type Layout interface {
	// Name is what --from and --to call the layout.
	Name() string
	Traits() Traits
	// Detect reports whether dir looks like this layout's, sound or not. Layouts that share a
	// container may all say yes, provided that Open tells them apart in Checkpoint.Layout.
	Detect(dir Dir) bool
	// Open reads headers only.
	Open(ctx context.Context, dir Dir, hints Hints) (*Checkpoint, error)
	// Place lays a model out in files. It writes nothing, and refuses a model or a grid that the
	// framework could not load.
	Place(m *model.Model, target Target) (*Output, error)
}

// Traits says what a layout can hold besides a Spec's weights.
type Traits struct {
	// Published layouts hold quantised weights, and keep the tokenizer beside the model.
	// The others are handed dequantised models.
	Published bool
	// Plain layouts take state dicts: they are handed models that have no Spec.
	Plain bool
	// ZeroExperts says that the layout can hold zero experts for any family.
	ZeroExperts bool
	// Trainer names the framework whose training state the layout can write, if any. State goes only
	// between layouts that name the same one.
	Trainer string
	// ReadOnly layouts are never a target.
	ReadOnly bool
	// AnyFamily layouts store tensors under Hugging Face's names, so they also read families that are not known.
	AnyFamily bool
}

// ConfigFinder is a Layout whose checkpoints may come with a Hugging Face config, or name one.
type ConfigFinder interface {
	// FindConfig returns a directory, or a model of the local cache as OWNER/NAME[@REVISION], or "". It need not exist.
	FindConfig(dir Dir) string
}

// Hints supply what a checkpoint cannot say. What its own files record always wins.
type Hints struct {
	// Config comes from --config, else from moeckpt.json. Spec is its architecture if its family is
	// known. Either may be nil, and may describe another depth or no MTP layer.
	Config *model.Config
	Spec   *model.Spec
	// Note is the Output.Note with which moeckpt wrote this directory, if it did. The checkpoint may
	// have been trained on and saved again since.
	Note json.RawMessage
	// Set holds the parameters of a rule file.
	Set map[string]string
	// Plain asks for the tensors under their stored names, with no Spec, if the layout can do that.
	// They are then bound for a rule file, so Set may hold that file's parameters too.
	Plain bool
}

// Checkpoint is an opened checkpoint.
type Checkpoint struct {
	// Layout is the name of the layout found.
	Layout  string
	Grid    Grid
	Dialect Dialect
	// SavedBy names the trainer, where a layout has several and can tell.
	SavedBy string
	// Iteration counts the training steps behind the checkpoint, or is 0 if it records none.
	Iteration int
	// Model's Config may be left nil; it is then derived from the Spec and the hints.
	Model *model.Model
	// Optimizer offers the training state, or is nil if there is none.
	Optimizer *Optimizer
	// ConfigKeys holds the training settings that the checkpoint records, such as attention_dropout, under
	// their Hugging Face keys. They go into a config that has to be made from the Spec alone.
	ConfigKeys map[string]float64
	// Tensors lists every stored tensor that Model draws on, replicas included.
	Tensors []tensor.View
	// Omitted accounts for everything else that is stored.
	Omitted []Omission
	// Assets are the files that travel with the model: tokenizer, chat template, generation config, code.
	Assets   []Asset
	Warnings []string
	// Lossy, if set, says why Model computes another function than what is stored. It is among the
	// Warnings, and a conversion needs --allow-lossy.
	Lossy string
	// Ranks is the framework's own reading of the stored tensors, written apart from Place.
	Ranks verify.Ranks
	// Modules are the parts of a state dict that can be run rank by rank, with no Spec.
	Modules []verify.Module
	// Native is the layout's own. Its Place finds it again in Target.Source.
	Native any
}

// Omission is something stored that is not part of the model.
type Omission struct {
	// Rule says why, in a few words that are the same for all of its kind: "optimizer state".
	Rule string `json:"rule"`
	// Name is that of the tensor or file.
	Name  string `json:"name"`
	Bytes int64  `json:"bytes"`
	// Optimizer marks state without which training cannot go on where it stopped. It is no omission
	// once Checkpoint.Optimizer has been read.
	Optimizer bool `json:"optimizer,omitempty"`
}

// Asset is a file that is copied as it is.
type Asset struct {
	Path string // relative to the model's directory, with slashes
	File tensor.File
}

// Target is what the user asked of Place. Zero fields were not named.
type Target struct {
	Grid    Grid
	Dialect Dialect
	// Source is the checkpoint being converted, or nil.
	Source *Checkpoint
	// Training, if set, is Source's state. Place writes all of it, each of its Values by State.Expr of
	// the weight's own placement, or refuses. The model has then not been edited.
	Training *model.Training
	// Reshard asks that what is not named stay as in Source, where that is valid.
	Reshard bool
	// AllowLossy turns a refusal because the framework would compute another function into a warning.
	AllowLossy bool
}

// Output is a checkpoint laid out but not yet written.
type Output struct {
	// Grid and Dialect are those of the Target with the defaults filled in.
	Grid    Grid
	Dialect Dialect
	Files   []shard.File
	// Extra holds the values that Files draw on besides the model's and Training.Values, such as padding rows.
	Extra shard.Values
	// Marker is the path of the file that makes the framework take the directory for a checkpoint.
	// It is published last.
	Marker string
	// Aside names the carried tensors that Files do not hold. They wait in a side file.
	Aside []string
	// Rules says which rule of a rule file took each logical tensor, as "file:line pattern".
	Rules map[string]string
	// Note is stored in moeckpt.json and returns in Hints.
	Note json.RawMessage
	// Lossy says that only Target.AllowLossy let this be written.
	Lossy    bool
	Warnings []string
}
