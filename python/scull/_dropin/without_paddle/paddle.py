from scull._dropin.stand_in import install

install()
