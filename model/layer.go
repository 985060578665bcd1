package model

import (
	"errors"
	"fmt"
)

// Layer is a list of blocks: usually a mixer and then a feed-forward part, but either may be absent.
// Each kind of block has its settings in a field, which is zero if the layer has no such block.
type Layer struct {
	// Attention serves grouped-query and latent attention.
	Attention Attention
	DeltaNet  DeltaNet
	Mamba     Mamba
	// Dense is the width of the dense MLP. Its DenseActivation is empty for SwiGLU.
	Dense           int
	DenseActivation ActivationKind
	MoE             MoE
	// Double marks a layer of two sublayers, each with attention and a dense MLP. Its Join is JoinShortcut.
	Double bool
	Hyper  Hyper
	// Sandwich makes its Join JoinSandwich.
	Sandwich bool
	// SharesFinalNorm marks an MTP layer with no last norm of its own. It reads the stream before the
	// model's final norm, and ends with that norm.
	SharesFinalNorm bool
}

// blockDefs lists the kinds of block in the order in which they run.
var blockDefs = []*blockDef{&attentionDef, &latentAttentionDef, &sparseAttentionDef, &compressedAttentionDef, &hybridAttentionDef, &deltaNetDef, &mambaDef, &mlpDef, &moeDef}

// Join says how a layer's blocks read and write the residual stream.
type Join string

// The joins.
const (
	// JoinPlain gives each block the normed stream, and adds its output at once.
	JoinPlain Join = "plain"
	// JoinShortcut is JoinPlain but for the last block, the MoE. That has no norm: it reads the normed
	// input of the first feed-forward block, and its output is added at the end.
	JoinShortcut Join = "shortcut"
)

// Join returns how the layer's blocks join the residual stream.
func (l *Layer) Join() Join {
	if l.Hyper.Streams > 0 {
		return JoinHyper
	}
	if l.Sandwich {
		return JoinSandwich
	}
	if l.Double && moeDef.in(l) {
		return JoinShortcut
	}
	return JoinPlain
}

// Sublayers returns how many times the layer's mixer and dense MLP come.
func (l *Layer) Sublayers() int {
	if l.Double {
		return 2
	}
	return 1
}

// Blocks returns the layer's blocks in the order in which their outputs are added to the stream.
func (l *Layer) Blocks() []Block {
	var blocks []Block
	shortcut := l.Join() == JoinShortcut
	for sublayer := range l.Sublayers() {
		for _, def := range blockDefs {
			if def.in(l) && (!shortcut || def.kind != MoEBlock) {
				blocks = append(blocks, Block{def.kind, sublayer, def.params[0].role})
			}
		}
	}
	if shortcut {
		blocks = append(blocks, Block{Kind: MoEBlock})
	}
	return blocks
}

func (l *Layer) normalise(hidden int) error {
	if l.MoE.Experts == 0 {
		l.MoE = MoE{}
	} else if !l.Double {
		l.Dense = 0
	}
	if l.Dense == 0 || l.DenseActivation == SwiGLU {
		l.DenseActivation = ""
	}
	var mixer BlockKind
	for _, def := range blockDefs {
		if !def.in(l) {
			continue
		}
		if err := def.normalise(l, hidden); err != nil {
			return err
		}
		if def.mixer && mixer != "" {
			return fmt.Errorf("it has both %s and %s", mixer, def.kind)
		} else if def.mixer {
			mixer = def.kind
		}
	}
	switch {
	case l.Double && (mixer == "" || l.Dense == 0):
		return errors.New("two sublayers need attention and a dense width")
	case len(l.Blocks()) == 0:
		return errors.New("it has neither attention nor an MLP")
	}
	return l.checkSandwich()
}
