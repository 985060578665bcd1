package s3

import (
	"cmp"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/store"
)

// withdraw aborts the uploads of an output that was not published, and removes what it has put at final keys.
func (s *sink) withdraw(records map[string]int64) error {
	record, err := load[publication](s, publicationRecord)
	if err = unlessDamaged(err); err != nil || record != nil && record.Done {
		return err
	}
	uploads, errUploads := s.loadUploads(records, uploadsDir)
	copies, errCopies := s.loadUploads(records, copiesDir)
	if err := cmp.Or(unlessDamaged(errUploads), unlessDamaged(errCopies)); err != nil {
		return err
	}
	if record != nil {
		if err := s.removeOurs(record, records, uploads); err != nil {
			return err
		}
	}
	return each(append(uploads, copies...), s.abort)
}

// removeOurs removes the objects at final keys that carry a token of this run, the marker first.
func (s *sink) removeOurs(record *publication, records map[string]int64, uploads []*upload) error {
	tokens := map[string]string{}
	for name := range within(records, store.DataDir+"/") {
		tokens[name] = record.Token
	}
	for _, u := range uploads {
		if !u.Held {
			tokens[u.Name] = u.Token
		}
	}
	remove := func(name string) error {
		if ours, err := s.hasToken(s.final(name), tokens[name]); !ours {
			return unlessMissing(err)
		}
		return s.remove(s.final(name))
	}
	if tokens[record.Marker] != "" {
		if err := remove(record.Marker); err != nil {
			return err
		}
	}
	return each(slices.Collect(maps.Keys(tokens)), remove)
}
