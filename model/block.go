package model

import (
	"iter"
	"reflect"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// BlockKind names a kind of block. Each is defined in a file block_KIND.go.
type BlockKind string

// Block is one step on the residual stream: a norm, and then a mixer of tokens or a feed-forward part.
type Block struct {
	Kind BlockKind
	// Sublayer tells apart two blocks of one kind in a layer. Their Params have the same number.
	Sublayer int
	// Norm is the role of the norm before the block. It is empty if the block has none of its own.
	Norm Role
}

// Class says what sort of tensor a parameter is, which decides how it may be cast or quantised.
type Class int

// The classes.
const (
	ClassProjection Class = iota + 1 // a matrix that may be quantised
	ClassMatrix                      // a matrix that is never quantised, such as a router
	ClassNorm                        // the weights of a norm, which lie near 1
	ClassVector                      // a bias, or any other vector
	ClassSelection                   // stays in F32, since rounding it changes which experts are chosen
	ClassFloat32                     // stays in F32, as every framework keeps it
	ClassIndex                       // whole numbers, which are never cast or trained
)

// blockDef is all that the logical model knows of a kind of block.
type blockDef struct {
	kind BlockKind
	// mixer says that the block mixes tokens. The others are feed-forward parts.
	mixer bool
	// in reports whether a layer has such a block, and field points to its settings there.
	in    func(l *Layer) bool
	field func(l *Layer) any
	// normalise is Spec.Normalise for these settings.
	normalise func(l *Layer, hidden int) error
	// splits returns the counts that the parallel sizes must divide.
	splits func(l *Layer) Splits
	// params begins with the block's norm. Kinds may share a role if they give it the same class.
	params []paramDef
}

// paramDef declares one parameter of a block.
type paramDef struct {
	role  Role
	class Class
	// module and name make its Hugging Face name.
	module module
	name   string
	// shape returns nil where the settings leave the parameter out.
	shape func(s sizes) tensor.Shape
}

// sizes is what a shape follows from. Its Layer is nil outside the layers.
type sizes struct {
	*Layer
	spec   *Spec
	hidden int
}

func (s *Spec) sizesAt(layer int) sizes {
	at := sizes{spec: s, hidden: s.Hidden}
	if layer >= 0 && layer < len(s.Layers)+len(s.MTP) {
		at.Layer = s.Layer(layer)
	}
	return at
}

// Splits holds the counts that the tensor, expert and expert-tensor parallel sizes must divide. 0 is any size.
type Splits struct{ TP, EP, ETP int }

func hiddenVector(s sizes) tensor.Shape { return shape(s.hidden) }
func shape(axes ...int) tensor.Shape    { return axes }

func shapeIf(present bool, axes ...int) tensor.Shape {
	if !present {
		return nil
	}
	return axes
}

func (k BlockKind) def() *blockDef {
	return blockDefs[slices.IndexFunc(blockDefs, func(def *blockDef) bool { return def.kind == k })]
}

func (def *blockDef) settings(l *Layer) reflect.Value { return reflect.ValueOf(def.field(l)).Elem() }

// IsMixer reports whether the block mixes tokens, as attention does. The others are feed-forward parts.
func (b Block) IsMixer() bool { return b.Kind.def().mixer }

// Settings returns the comparable value that describes one of the layer's blocks, such as its Attention.
func (l *Layer) Settings(b Block) any { return b.Kind.def().settings(l).Interface() }

// Splits returns what parallel sizes must divide for the layer to be split over ranks.
func (l *Layer) Splits() (all Splits) {
	for _, block := range l.Blocks() {
		all = all.And(block.Kind.def().splits(l))
	}
	return all
}

// And returns the splits that satisfy both.
func (s Splits) And(other Splits) Splits {
	return Splits{gcd(s.TP, other.TP), gcd(s.EP, other.EP), gcd(s.ETP, other.ETP)}
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// BlockParams yields the weights of one block of layer i: its norm first, and the routed experts' last.
func (s *Spec) BlockParams(i int, b Block) iter.Seq[Param] {
	return func(yield func(Param) bool) {
		at, rows := Param{Layer: i, Sublayer: b.Sublayer}, b.Kind.def().params
		_ = s.yieldOwn(at, rows, yield) && s.yieldExperts(at, rows, yield)
	}
}

func (s *Spec) yieldOwn(at Param, rows []paramDef, yield func(Param) bool) bool {
	for _, row := range rows {
		if at.Role = row.role; !row.module.ofExpert && row.shape(s.sizesAt(at.Layer)) != nil && !yield(at) {
			return false
		}
	}
	return true
}

func (s *Spec) yieldExperts(at Param, rows []paramDef, yield func(Param) bool) bool {
	layer := s.sizesAt(at.Layer)
	var roles []Role
	for _, row := range rows {
		if row.module.ofExpert && row.shape(layer) != nil {
			roles = append(roles, row.role)
		}
	}
	for at.Expert = range layer.MoE.Experts {
		for _, at.Role = range roles {
			if !yield(at) {
				return false
			}
		}
	}
	return true
}
