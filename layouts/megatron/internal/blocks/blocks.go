// Package blocks owns a model as Megatron builds one: its args in both directions, and where each
// parameter sits. What concerns one kind of block is in block_KIND.go, which registers itself.
//
// One statement of placement serves all layouts in both directions. A torch checkpoint is that
// statement once for each rank, and a torch_dist checkpoint is the statement for a grid of one.
package blocks

import (
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// A kind is all that Megatron's layouts know of a kind of block, but for its rank view. Each is
// registered by its file, block_KIND.go. Only read, describe and place are required.
type kind struct {
	// keys lists the args that read takes in.
	keys string
	// variants lists the values of experimental_attention_variant that read takes in.
	variants []string
	// read gives the block to the layers that have it, according to the args.
	read func(a *Reader, spec *model.Spec)
	// usual kinds are read last, and go to the layers that no other kind has taken.
	usual bool
	// readMTP changes what MTP layer i does not have from the last layer, of which it is a copy.
	readMTP func(a *Reader, layer *model.Layer, i int)
	// complete takes from the config's architecture what args cannot record for layer i.
	complete func(a *Reader, layer *model.Layer, i int, config *Architecture)

	// describe is the inverse of read. It records settings that are off too, to replace the source's.
	describe func(arch *Architecture, s *args.Settings)
	// alike reports whether a layer's block differs from the others only in ways that args can say.
	// By default it must equal them.
	alike func(arch *Architecture, layer *model.Layer) bool
	// check refuses settings for which the framework has no place.
	check func(arch *Architecture) error
	gaps  func(arch *Architecture) []gap
	// splits lists what tp tensor ranks must share evenly.
	splits func(arch *Architecture, d Dialect, tp int) []split

	// startsNoStage says why a layer cannot be the first of a later pipeline stage, if it cannot.
	startsNoStage func(layer *model.Layer) string

	// place says where the block's parameters sit, for reading and writing alike.
	place func(p *placer, b model.Block)
	// numbered says that torch_dist numbers the layers of a model that has the block, even if all are alike.
	// needsTE says that the local layer spec lacks it.
	numbered, needsTE bool
	// rounded lists the roles for Architecture.Rounded, and lessOne those of them for Architecture.LessOne.
	lessOne, rounded []model.Role
}

// A gap is a way in which the framework computes another function from the same weights.
type gap struct {
	// field is the part of the Spec that args lose by it, if they lose any.
	field   string
	applies bool
	text    string
}

// A split is a count of something. 0 is nothing to split.
type split struct {
	count int
	what  string
}

var kinds = map[model.BlockKind]*kind{}

func register(name model.BlockKind, k *kind) {
	kinds[name] = k
	args.Map(k.keys)
}

// A Reader builds an architecture from args.
type Reader struct {
	*args.Args
	Framework *Framework
	// Shape returns that of a stored tensor whose name ends in suffix, or nil. The tensors tell what a
	// custom layer spec has changed.
	Shape func(suffix string) tensor.Shape
	// AsConfig says that the args were read as the keys of a config, in which no window means that there is none.
	AsConfig bool
}
