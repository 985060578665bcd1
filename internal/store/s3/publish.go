package s3

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
)

const (
	publicationRecord = "publish.json"
	// copiesDir holds the records of the uploads by which large held files reach their final keys.
	copiesDir = "copies/"
)

// A publication is the record of how far publishing has come.
type publication struct {
	header
	// Token marks the files that are copied out of the staging.
	Token  string `json:"token"`
	Marker string `json:"marker"`
	// Cleared says that the old output is gone, and Done that the new one is whole.
	Cleared bool `json:"cleared"`
	Done    bool `json:"done"`
}

// Publish removes the old output, completes the uploads, has the result verified, and then adds the
// files that waited in the staging. The marker is last, whichever way it comes.
func (s *sink) Publish(p store.Publication) error {
	record, err := load[publication](s, publicationRecord)
	if err = cmp.Or(err, s.usable()); err != nil {
		return err
	}
	record = cmp.Or(record, &publication{header: currentHeader, Token: rand.Text(), Marker: p.Marker})
	if !record.Cleared {
		if err := s.removeOld(p, record); err != nil {
			return err
		}
	}
	if !record.Done {
		if err := s.installNew(p, record.Token); err != nil {
			return err
		}
		record.Done = true
		if err := s.saveJSON(publicationRecord, record); err != nil {
			return err
		}
	}
	return s.Save(store.RunRecord, nil)
}

// removeOld removes the old output: its marker first, and last its manifest, which says what else is ours to remove.
func (s *sink) removeOld(p store.Publication, record *publication) error {
	// What appears after this listing has not been checked, and so is not removed.
	old, err := s.filesBelow(s.dst)
	if err != nil {
		return err
	}
	s.cache.forget()
	marker, err := p.CheckOld("")
	if err != nil {
		return err
	}
	var first, middle, last []string
	for name := range old {
		switch top, _, _ := strings.Cut(name, "/"); {
		case store.Bystander(top):
		case name == marker:
			first = append(first, s.final(name))
		case name == manifest.Name:
			last = append(last, s.final(name))
		default:
			middle = append(middle, s.final(name))
		}
	}
	if len(first)+len(middle)+len(last) > 0 {
		err = s.saveJSON(publicationRecord, record)
	}
	for _, paths := range [][]string{first, middle, last} {
		if err == nil {
			err = s.remove(paths...)
		}
	}
	if err != nil {
		return err
	}
	record.Cleared = true
	return s.saveJSON(publicationRecord, record)
}

// installNew completes the uploads, has the output verified, and copies the waiting files out of the staging.
func (s *sink) installNew(p store.Publication, token string) error {
	records, err := s.filesBelow(s.Staging())
	if err != nil {
		return err
	}
	uploads, err := s.loadUploads(records, uploadsDir)
	if err != nil {
		return err
	}
	v, waiting := &view{store.Tree{}, map[string]string{}}, within(records, store.DataDir+"/")
	placeMarker := func() error { return nil }
	// A marker that is uploaded straight to its final key is held back by completing it last.
	if i := slices.IndexFunc(uploads, func(u *upload) bool { return u.Name == p.Marker && !u.Held }); i >= 0 {
		marker := uploads[i]
		uploads, placeMarker = slices.Delete(uploads, i, i+1), func() error { return s.complete(marker) }
	}
	for _, u := range uploads {
		v.add(u.Name, u.Size, s.target(u))
		if u.Held {
			waiting[u.Name] = u.Size
		}
	}
	for name, size := range waiting {
		v.add(name, size, s.staged(name))
	}
	if size, held := waiting[p.Marker]; held {
		placeMarker = func() error { return s.copyToFinal(p.Marker, size, token) }
		delete(waiting, p.Marker)
	}
	return store.InOrder(
		func() error { return each(uploads, s.complete) },
		func() error { return s.withView(s.record(store.DataDir), v, p.Verify) },
		s.usable,
		func() error {
			return each(slices.Collect(maps.Keys(waiting)), func(name string) error { return s.copyToFinal(name, waiting[name], token) })
		},
		placeMarker,
	)
}

// within returns the files whose names have a prefix, without it.
func within(files map[string]int64, prefix string) map[string]int64 {
	found := map[string]int64{}
	for name, size := range files {
		if name, ok := strings.CutPrefix(name, prefix); ok {
			found[name] = size
		}
	}
	return found
}

// loadUploads returns the uploads that are recorded in a directory of the staging. If one is damaged, it returns
// the others with errDamaged.
func (s *sink) loadUploads(records map[string]int64, dir string) ([]*upload, error) {
	names := slices.Collect(maps.Keys(within(records, dir)))
	uploads, errs := make([]*upload, len(names)), make([]error, len(names))
	err := workers.Each(context.Background(), store.InFlight, len(names), func(i int) error {
		uploads[i], errs[i] = load[upload](s, dir+names[i])
		return unlessDamaged(errs[i])
	})
	return slices.DeleteFunc(uploads, func(u *upload) bool { return u == nil }), cmp.Or(err, cmp.Or(errs...))
}

func unlessDamaged(err error) error {
	if errors.Is(err, errDamaged) {
		return nil
	}
	return err
}
